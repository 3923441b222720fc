import json
import shlex
from pathlib import Path

import pytest

from mmserve.cli import build_parser
from mmserve.cli.flags import read_settings
from mmserve.settings import Settings

RERANKER = {
    "architectures": ["Qwen3VLForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


def parse(line):
    return build_parser(["serve"]).parse_args(["serve", *shlex.split(line, comments=True)])


def refusal(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    return capsys.readouterr().err


def limits(images, videos):
    return {"max_images_per_request": images, "max_videos_per_request": videos}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "a/b -tp 2 --enforce_eager",
            {"model_path": "a/b", "tp_size": 2, "disable_cuda_graph": True},
        ),
        ("--max-num-seqs 4 a/b", {"model_path": "a/b", "max_running_requests": 4}),
        ("--served-model-name=x a/b", {"model_path": "a/b", "served_model_name": "x"}),
        (
            "--tp 1 --disable-decode-cuda-graph --max-device-loras 2",
            {"disable_cuda_graph": True, "max_loras_per_batch": 2},
        ),
        (
            "--max-model-len 32K --max-num-batched-tokens 1.5k",
            {"context_length": 32768, "chunked_prefill_size": 1500},
        ),
        ("--max-model-len 9 --max-model-len -1", {}),
        (
            "--gpu-memory-utilization .9 --watchdog-timeout 5. --port 08000 --max-num-seqs +1_000",
            {
                "mem_fraction_static": 0.9,
                "watchdog_timeout": 5,
                "port": 8000,
                "max_running_requests": 1000,
            },
        ),
        ("--no-enable-prefix-caching --enable-prefix-caching", {}),
        (
            """--limit-mm-per-prompt '{"image": {"count": 2, "width": 9}, "video": 0}'""",
            limits(2, 0),
        ),
        ("--limit-mm-per-prompt image=2,video=1", limits(2, 1)),
        ("--limit-mm-per-prompt.image 3 --limit-mm-per-prompt.video=1", limits(3, 1)),
        ("""--limit-mm-per-prompt '{"image": {"width": 9}}'""", {}),
        ("--language-model-only --limit-mm-per-prompt.image 2", limits(0, 0)),
        ("--api-key -a_b --chat-template-content-format openai", {"api_key": "-a_b"}),
        (
            "--default-chat-template-kwargs.enable_thinking False",
            {"default_chat_template_kwargs": '{"enable_thinking": false}'},
        ),
        (
            """--media-io-kwargs '{"video": {"num_frames": 512, "fps": 1}}'""",
            {"max_video_frames": 512, "mm_processor_kwargs": '{"videos_kwargs": {"fps": 1}}'},
        ),
        (
            "--mm-processor-kwargs.max_pixels 9 --media-io-kwargs.video.num_frames 8",
            {"mm_processor_kwargs": '{"max_pixels": 9, "videos_kwargs": {"num_frames": 8}}'},
        ),
        ("""--media-io-kwargs '{"video": {"num_frames": -1}}'""", {}),
        ("""--rope-scaling '{"factor": 2}'""", {"hf_overrides": '{"rope_scaling": {"factor": 2}}'}),
        (
            "-q awq_marlin --generation-config vllm",
            {"quantization": "awq", "sampling_defaults": "openai"},
        ),
        (
            "a/b --served-model-name x y z",
            {"model_path": "a/b", "served_model_name": "x", "served_model_aliases": ("y", "z")},
        ),
        (
            """--lora-modules a=b '{"name": "c", "path": "d"}' --lora-paths e""",
            {"lora_paths": ("a=b", "c=d", "e")},
        ),
        (
            """--allowed-origins '["http://a", "http://b"]'""",
            {"allowed_origins": ("http://a", "http://b")},
        ),
        ("--runner pooling", {"task": "pooling"}),
        ("--log-level INFO --disable-uvicorn-access-log", {"no_access_log": True}),
        ("--is-embedding", {"task": "pooling"}),
        ("--runner pooling --convert embed --hf-overrides.is_matryoshka true", {"task": "embed"}),
        (f"--hf_overrides '{json.dumps(RERANKER)}' --runner pooling", {"task": "rerank"}),
        ("--task score", {"task": "rerank"}),
    ],
)
def test_a_line_means_its_settings_and_nothing_is_passed_over(line, expected):
    parsed = parse(line)
    assert (read_settings(parsed), parsed.notices) == (Settings(**expected), [])


def test_each_flag_that_only_tunes_gets_one_notice():
    parsed = parse(
        "--speculative-config.method mtp --speculative-config.num_speculative_tokens 1 "
        "--no-async-scheduling --lora-target-modules q_proj v_proj --ep 8"
    )
    assert read_settings(parsed) == Settings()
    assert [notice.partition(" is ignored: ")[0] for notice in parsed.notices] == [
        *("--speculative-config", "--no-async-scheduling", "--lora-target-modules", "--ep"),
    ]


@pytest.mark.parametrize(
    "line",
    [
        *("-O3", "-O 3", "-cc.cudagraph_mode=NONE", "-ep", "--structured-outputs-config.backend a"),
        *("--chunked-prefill-size -1", "-q moe_wna16", "--load-format fastsafetensors"),
    ],
)
def test_a_spelling_or_a_value_that_only_tunes(line):
    parsed = parse(line)
    assert (read_settings(parsed), len(parsed.notices)) == (Settings(), 1)


def test_flags_that_were_documented_are_still_taken():
    line = Path(__file__).with_name("documented_flags.txt").read_text()
    assert len(parse(line).notices) > 80


def test_a_flag_of_our_own_wins_over_one_that_is_passed_over():
    parser = build_parser(["serve"])
    parser._subparsers._group_actions[0].choices["serve"].add_argument("--page-size")
    parsed = parser.parse_args(["serve", "--page-size", "32"])
    assert (parsed.page_size, parsed.notices) == ("32", [])


def test_all_that_cannot_be_honoured_is_reported_together(capsys):
    flags = "--nnodes 2", "--allow-auto-truncate", "--max-num-seqs many", "--logits-processors a"
    heading, *lines = refusal(f"a/b --enforce-eager {' '.join(flags)}", capsys).splitlines()
    assert heading == "mmserve serve: 4 flags cannot be used:"
    assert [line.split()[0].rstrip(":") for line in lines] == [flag.split()[0] for flag in flags]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--download-dir /data", "set HF_HUB_CACHE"),
        ("--watermark-key=secret", "--watermark-key is not a flag here. If it only tunes"),
        ("--mem-fraction 0.8", "did you mean --mem-fraction-static?"),
        ("--context-lenght 9", "did you mean --context-length?"),
        ("a/b c/d", "name only one model"),
        ("a/b --port 1 secret", "--port has a value too many"),
        ("--api-key a secret", "--api-key takes one key"),
        ("--api-key -tp 2", "--api-key needs a value"),
        ("--hf-token secret", "set HF_TOKEN"),
        ("--served-model-name x a/b", "name the model before it"),
        ("--enforce-eager=false", "--enforce-eager takes no value"),
        ("--max-model-len", "--max-model-len needs a value"),
        ("--limit-mm-per-prompt images=2", "takes image, video, audio, but not images"),
        ("--hf-overrides {a:1}", "--hf-overrides is not JSON"),
        ("--allowed-origins [a]", "--allowed-origins is not JSON"),
        ("--quantization bitsandbytes", "--quantization: invalid choice"),
        ("--runner draft", "--runner: invalid choice"),
        ("--config /no/such.yaml", "cannot be read: No such file"),
    ],
)
def test_a_refusal_says_what_to_do(capsys, line, advice):
    (said,) = refusal(line, capsys).splitlines()
    assert advice in said and "secret" not in said


def test_a_config_file_gives_what_the_line_leaves_out(tmp_path, capsys):
    (file := tmp_path / "serve.yaml").write_text(
        "model: a/b\nport: 1\nmax_model_len: 64\nenable-prefix-caching: false\n"
        "enforce-eager: false\nasync-scheduling: true\nlimit-mm-per-prompt: {image: 2, video: 0}\n"
    )
    parsed = parse(f"--port 2 --config {file}")
    assert read_settings(parsed) == Settings(
        model_path="a/b", port=2, context_length=64, disable_radix_cache=True, **limits(2, 0)
    )
    assert len(parsed.notices) == 1
    file.write_text("api-key: [secret")
    assert refusal(f"--config {file}", capsys).endswith("is not YAML (see --help)\n")


@pytest.mark.parametrize("entry", ["api-key:", "api_keys: no", "allowed-media-domains: []"])
def test_a_guard_that_a_config_file_leaves_empty_is_refused(tmp_path, capsys, entry):
    (file := tmp_path / "serve.yaml").write_text(f"quantization: null\n{entry}")
    (said,) = refusal(f"--config {file}", capsys).splitlines()
    assert f"--{entry.partition(':')[0]} needs a value" in said


def test_a_config_file_may_say_which_kind_of_pooling(tmp_path):
    (file := tmp_path / "serve.yaml").write_text(json.dumps({"hf-overrides": RERANKER}))
    assert parse(f"--runner pooling --config {file}").task == "rerank"


def test_help_shows_our_own_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse("--help")
    shown = capsys.readouterr().out
    assert shown.startswith("usage: mmserve serve [MODEL]") and "--revision" in shown
