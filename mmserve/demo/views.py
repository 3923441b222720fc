"""The page's own HTML.

All text from the model, the user or the server goes through here, where the templates escape it.
None may go to `gr.Markdown`, `gr.Chatbot` or `gr.Error`, which render HTML and fetch images.
"""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup

# No tags, links or images: a picture can dictate an answer, which must not reach another site.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True}).disable(
    ["autolink", "image", "link", "reference"]
)

_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, auto_reload=False
)
_templates.filters["markdown"] = lambda text: Markup(_MARKDOWN.render(text))
_templates.filters["finest"] = lambda views: max(views, key=len)


def render(template: str, **values: object) -> str:
    return _templates.get_template(f"{template}.html").render(values)
