"""HTML in which everything that is not marked as Html is escaped, and the page around a report."""

from collections.abc import Iterable, Sequence
from html import escape

from atlasfuse import __version__

_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;color:#1d2733;background:#f3f5f8;margin:0}
main{max-width:1080px;margin:0 auto;padding:24px 20px;overflow-wrap:anywhere}
h1{font-size:26px;margin:0}h2{font-size:18px;margin:0 0 8px}h3{font-size:15px;margin:16px 0 6px}
p{margin:6px 0}.note,footer{color:#566373;font-size:13px}footer{margin-top:20px}
section,.card{background:#fff;border:1px solid #dde3ea;border-radius:8px;padding:16px 20px;margin-top:16px}
section.alert{background:#fdecea;border:2px solid #c62828}.alert h2{color:#b71c1c}
.cards{display:flex;flex-wrap:wrap;column-gap:12px}.card{flex:1 1 110px;padding:10px 16px}
.card b{display:block;font-size:24px;line-height:1.2}.scroll{overflow-x:auto}
table{border-collapse:collapse;width:100%;font-size:13px;font-variant-numeric:tabular-nums}
th,td{padding:4px 7px;text-align:right;border-bottom:1px solid #e8ecf1;overflow-wrap:normal}
td{white-space:nowrap}th{color:#566373;vertical-align:bottom}.text{text-align:left}
.wrap td{white-space:normal;overflow-wrap:anywhere;vertical-align:top}.wrap td:first-child{width:25%}
tr.flagged{background:#fff3e0}summary{cursor:pointer;font-weight:600;margin:8px 0}
pre{background:#f3f5f8;padding:10px;border-radius:6px;white-space:pre-wrap;font-size:13px}
.plots{display:grid;grid-template-columns:repeat(auto-fit,minmax(420px,1fr));gap:8px 24px}
.plot{width:100%;max-width:620px;font-size:11px;fill:#1d2733}
.planes{display:grid;grid-template-columns:repeat(3,1fr);gap:6px}
.planes>svg{width:100%;background:#000;border-radius:4px;fill:#fff;font-size:4px}
.planes text{paint-order:stroke;stroke:#000;stroke-width:.9px}.planes image{image-rendering:pixelated}
.planes path{fill:none;stroke-linecap:square;vector-effect:non-scaling-stroke}
figure{margin:14px 0 0;break-inside:avoid}figcaption{margin-bottom:4px}
.tiles{display:grid;grid-template-columns:repeat(auto-fill,minmax(300px,1fr));gap:0 12px;font-size:13px}
.tiles figure{content-visibility:auto;contain-intrinsic-size:auto 160px}.tiles .flagged{background:#fff3e0}
.tiles img{display:block;width:100%;aspect-ratio:3;border-radius:4px}.tiles ul{margin:0;padding-left:18px}
.tiles figcaption{padding:2px 6px}.tiles :target{outline:3px solid #1f5fa8}
.key{display:inline-block;margin-right:14px}
.key i{display:inline-block;width:14px;height:10px;margin-right:5px;border-radius:2px}
"""


class Html(str):
    """Text that is markup already."""


def join(*parts: object) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(str(part)) for part in parts))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An element. `class_` and `stroke_width` stand for `class` and `stroke-width`; None is left out."""
    written = ""
    for attribute, value in attributes.items():
        if value is not None:
            text = f"{value:.5g}" if isinstance(value, float) else escape(str(value))
            written += f' {attribute.rstrip("_").replace("_", "-")}="{text}"'
    return Html(f"<{name}{written}>" + ("" if name == "img" else f"{join(*children)}</{name}>"))


def section(title: str, *children: object, alert: bool = False) -> Html:
    return tag("section", tag("h2", title), *children, class_="alert" if alert else None)


def note(*children: object) -> Html:
    return tag("p", *children, class_="note")


def folded(title: str, *children: object, shown: bool = False) -> Html:
    return tag("details", tag("summary", title), *children, open="" if shown else None)


def bullets(items: Iterable[object]) -> Html:
    return tag("ul", *(tag("li", item) for item in items))


def cards(figures: Iterable[tuple[object, str]]) -> Html:
    """Headline figures, each with its caption."""
    shown = (tag("div", tag("b", value), note(caption), class_="card") for value, caption in figures)
    return tag("div", *shown, class_="cards")


def figure(*caption: object, planes: Html) -> Html:
    return tag("figure", tag("figcaption", *caption), planes)


def key(color: str, text: str) -> Html:
    return tag("span", tag("i", style=f"background:{color}"), text, class_="key")


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], text: int = 1, flagged: Sequence[bool] = ()
) -> Html:
    """The first `text` columns are words and the others numbers. Flagged rows stand out."""

    def line(cell: str, values: Sequence[object], flag: bool = False) -> Html:
        cells = (tag(cell, value, class_="text" if i < text else None) for i, value in enumerate(values))
        return tag("tr", *cells, class_="flagged" if flag else None)

    body = (line("td", row, bool(flagged) and flagged[i]) for i, row in enumerate(rows))
    whole = tag("table", tag("thead", line("th", header)), tag("tbody", *body))
    return tag("div", whole, class_="wrap" if text == len(header) else "scroll")


def page(title: str, subtitle: str, *parts: object) -> str:
    """A whole document, which a browser lets load nothing and run nothing."""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    footer = tag("footer", f"atlasfuse {__version__}. Research software, not a medical device.")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"{tag('title', title)}<style>{_STYLE}</style></head>\n"
        f"<body>{tag('main', tag('h1', title), note(subtitle), *parts, footer)}</body></html>\n"
    )
