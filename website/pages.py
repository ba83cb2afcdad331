"""Write the site's sources to build/website/, for Zensical to build.

The manual is written to be read in the repository. This adds the files outside docs/ that it links to, the API
reference with links into it, and the navigation.
"""

import ast
import json
import posixpath
import re
import shutil
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent
BUILD = ROOT / "build" / "website"
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
CODE = re.compile(
    r"""
      ^[ ]*```(?s:.*?)^[ ]*```           # a block of code, which is left alone
    | \[[^\]`]*(?:`[^`]*`[^\]`]*)*\]\(   # and so is the text of a link
    | (?P<heading>^\#.*)
    | (?P<comparison>(?<=\n\n)(?!```)(?:.+\n)*?.*(?:FastMCP|`fastmcp`).*(?:\n.+)*)
    | `(?P<code>[^`]+)`
    """,
    re.MULTILINE | re.VERBOSE,
)
MODULES = [
    "duplex_mcp",
    "duplex_mcp.auth",
    "duplex_mcp.backends.redis",
    "duplex_mcp.client",
    "duplex_mcp.contract",
    "duplex_mcp.extensions",
    "duplex_mcp.extensions.apps",
    "duplex_mcp.extensions.search",
    "duplex_mcp.extensions.code",
    "duplex_mcp.extensions.audit",
    "duplex_mcp.extensions.skills",
    "duplex_mcp.fastapi",
    "duplex_mcp.gateway",
    "duplex_mcp.litestar",
    "duplex_mcp.logs",
    "duplex_mcp.oauth",
    "duplex_mcp.openapi",
    "duplex_mcp.pydantic_ai",
]
GIVEN = {"Call", "Context", "Notifier", "Services", "Session", "Store"}
"""Classes whose instances the SDK hands out. The reference leaves out their constructors."""
INSTANCES = {
    "client": "Client",
    "ctx": "Context",
    "ctx.notifier": "Notifier",
    "ctx.session": "Session",
    "ctx.store": "Store",
    "group": "ClientGroup",
    "login": "Login",
    "notifier": "Notifier",
    "server": "Server",
    "server.notifier": "Notifier",
    "session": "Session",
}
"""What the manual calls an instance of each class, so that `ctx.elicit` can link to `Context.elicit`."""


def main():
    manual = [f"docs/{page.name}" for page in ROOT.glob("docs/*.md")]
    examples = linked_examples(["README.md", *manual])
    about = ["CHANGELOG.md", "CONTRIBUTING.md", "LICENSE"]
    pages = {site_path(path): page_for(path) for path in ["README.md", *manual, *examples, *about]}
    homes = {name: module for module in reversed(MODULES) for name in public_names(module)}
    for path in map(site_path, ["README.md", *manual]):
        pages[path] = link_names(pages[path], homes)
    reference = reference_pages(homes)
    pages |= {f"reference/{module}.md": text for module, text in reference.items()}
    navigation = [
        {"Home": "index.md"},
        {"Manual": manual_sections()},
        {"API reference": [{module: f"reference/{module}.md"} for module in reference]},
        {"Examples": [{path.removeprefix("examples/"): site_path(path)} for path in examples]},
        {"Contributing": [site_path(path) for path in about]},
    ]

    shutil.rmtree(BUILD, ignore_errors=True)
    shutil.copytree(ROOT / "docs", BUILD / "pages")  # for the images
    shutil.copytree(HERE / "assets", BUILD / "pages" / "assets")
    for path, text in pages.items():
        write(BUILD / "pages" / path, text)
    settings = read("website/settings.yml").replace("$TEMPLATES", json.dumps(str(HERE.resolve() / "templates")))
    write(BUILD / "mkdocs.yml", f"{settings}\nnav: {json.dumps(navigation)}\n")


def read(path):
    return (ROOT / path).read_text("utf-8")


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")


def site_path(path):
    """Where a file of the repository is in the site."""
    if path == "README.md":
        return "index.md"
    return path.removeprefix("docs/") if path.startswith("docs/") or path.endswith(".md") else f"{path}.md"


def page_for(path):
    """A Markdown file with its links pointed at the site's pages, or any other file as a block of code."""
    if not path.endswith(".md"):
        return f"# {path}\n\n````{Path(path).suffix.removeprefix('.') or 'text'}\n{read(path)}````\n"

    def relink(link):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
        return site_path(target) if (ROOT / target).is_file() else link[0]

    # In a table, GitHub needs a backslash before a pipe in `code`, and Python-Markdown would show it.
    return LINK.sub(relink, read(path)).replace(r" \| ", " | ")


def link_names(page, homes):
    """Link the first mention of each public name in a section to the reference. `homes` gives each name's module."""
    linked = set()

    def link(match):
        if match["heading"]:
            linked.clear()
        if match["comparison"]:  # its names may be another SDK's, except in a table's last column
            return re.sub(r"(?m)[^|\n]+\|$", lambda cell: CODE.sub(link, cell[0]), match[0])
        target = match["code"] and full_name(match["code"], homes)
        if not target or target in linked:
            return match[0]
        linked.add(target)
        return f'<autoref identifier="{target}" optional>{match[0]}</autoref>'  # plain code, if it has no entry

    return CODE.sub(link, page)


def full_name(code, homes):
    """The name in the reference for code such as `await ctx.elicit(...)` or `@server.tool`, or None."""
    match = re.fullmatch(r"(?:await |@)?([\w.]+)(?:\(.*\))?", code, re.DOTALL)
    name = match[1] if match else ""
    owner, _, member = name.rpartition(".")
    if owner in INSTANCES:
        name = f"{INSTANCES[owner]}.{member}"
    elif owner in MODULES:
        name = member
    home = homes.get(name.partition(".")[0])
    return f"{home}.{name}" if home else None


def manual_sections():
    """The README's list of pages: a section for each `###` heading under "Manual", and a page for each table row."""
    sections = []
    for section in read("README.md").partition("\n## Manual\n")[2].split("\n### ")[1:]:
        rows = re.findall(r"^\| \[(.+?)\]\(docs/(.+?)\)", section, re.MULTILINE)
        sections.append({section.partition("\n")[0]: [{title: path} for title, path in rows]})
    return sections


def linked_examples(pages):
    """The examples that these pages link to, and the other modules of those that have a folder."""
    links = re.findall(r"\]\((?:\.\./)?(examples/[^)#]+)", "".join(map(read, pages)))
    linked = {ROOT / link for link in links}
    siblings = {file for path in linked if path.parent.name != "examples" for file in path.parent.glob("[!_]*.py")}
    return sorted(path.relative_to(ROOT).as_posix() for path in linked | siblings if path.is_file())


def public_names(module):
    """The names in a module's `__all__`. It is not imported, since that may need an extra."""
    path = "src/" + module.replace(".", "/")
    tree = ast.parse(read(f"{path}/__init__.py" if (ROOT / path).is_dir() else f"{path}.py"))
    [names] = [n.value for n in tree.body if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == "__all__"]
    return sorted(ast.literal_eval(names), key=str.lower)


def reference_pages(homes):
    """A page for each public module. A name that two modules export is described under the first."""
    pages = {}
    for module in MODULES:
        parts = [directive(module, members=False, heading_level=1, show_root_full_path=True)]
        for name in public_names(module):
            if (home := homes[name]) == module:
                parts.append(directive(f"{module}.{name}", merge_init_into_class=name not in GIVEN))
            else:
                parts.append(f"## {name}\n\nThe same as [`{home}.{name}`][{home}.{name}].")
        pages[module] = "\n\n".join(parts)
    return pages


def directive(name, **options):
    return f"::: {name}\n    options: {json.dumps(options)}"


if __name__ == "__main__":
    main()
