"""A format's template, grammar and parser, with no model and no process."""

import json

import msgspec

from mmserve.grammar.compiler import Vocabulary
from mmserve.grammar.kinds import Function, ToolCalls
from mmserve.grammar.matcher_process import Job, _Matchers
from mmserve.text.conversation import Chat, PastCall, Turn
from mmserve.text.output import Output, TextRules
from mmserve.text.reasoning import markers_in
from mmserve.text.template import ChatTemplate
from mmserve.text.tokenizer import Tokenizer
from tests.checkpoints.scripted import with_markers


def tool(schema, name="f"):
    return json.dumps({"type": "function", "function": {"name": name, "parameters": schema}})


class Rig:
    def __init__(self, source, folder, template):
        self.reference = with_markers(source, folder, template)
        self.tokenizer = tokenizer = Tokenizer(folder, None)
        self.template = ChatTemplate(template, tokenizer, None, thoughts=markers_in(template))
        self.format, self._eos = self.template.tool_format, self.reference.eos_token_id
        vocabulary = Vocabulary(len(tokenizer.ids), self._eos, tokenizer.special_ids, frozenset())
        self._matchers = _Matchers(self.reference.backend_tokenizer.to_str(), vocabulary)

    def encode(self, text):
        return self.tokenizer.encode(text, False)

    def prompt(self, *turns, **fields):
        return self.encode(self.template.render(Chat(list(turns), **fields), "messages"))

    def written(self, *arguments):
        """The ids of calls of `f`, as the template writes them."""
        calls = [PastCall("1", "f", json.dumps(each)) for each in arguments]
        turns = Turn("user", ["Hi"]), Turn("assistant", [""], calls=calls)
        ids = self.prompt(*turns, add_generation_prompt=False)
        start, end = map(self.tokenizer.find, (self.format.start, self.format.end))
        return ids[ids.index(start) : len(ids) - ids[::-1].index(end)]

    def grammar(self, schema, several=True, optional=False):
        functions = [Function("f", {"type": "object"} | schema, True)]
        calls = ToolCalls(functions, several, optional, format=self.format.names[0])
        return msgspec.json.encode(calls)

    def following(self, grammar, ids):
        """The tokens that may come after these, of which there are none if they are refused."""
        try:
            mask = self._matchers.work(Job("tool_calls", None, 0, ids), grammar).mask
        except ValueError:
            if not ids:
                raise
            return []
        return [id for id in range(8 * len(mask)) if mask[id // 8] >> id % 8 & 1]

    def allows(self, schema, ids, **options):
        return self._eos in self.following(self.grammar(schema, **options), ids)

    def walk(self, schema, random, length=150):
        """A call drawn under the masks, or None if it grew too long. It must never be stuck."""
        grammar, ids = self.grammar(schema, several=False), []
        ending = self.encode("\n</parameter>\n</function>")
        for _ in range(length):
            allowed = self.following(grammar, ids)
            assert allowed, self.tokenizer.decode(ids)
            if allowed == [self._eos]:
                return ids
            if random.random() < 0.3 and self.following(grammar, ids + ending):
                ids += ending
                continue
            texts = map(self.tokenizer.token_text, allowed)
            ids += random.choices(allowed, [99 if t in '<|"|>]},:ab12' else 0.2 for t in texts])
        return None

    def output(self, schema):
        rules = TextRules(calls="after text", tool_format=self.format.names[0])
        return Output(self.tokenizer, rules._replace(tools=(tool(schema),)))

    def read(self, schema, ids):
        output = self.output(schema)
        for id in ids:
            output.add(id)
        output.flush()
        assert all(call.is_whole for call in output.tool_calls)
        return [json.loads(call.arguments) for call in output.tool_calls]
