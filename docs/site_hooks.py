"""MkDocs hooks. The site has the repository's own paths, so a link works both there and among the plain files."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
CONTENTS = "docs/README.md"
PUBLISHED = "README.md", "CHANGELOG.md", "docs/**/*.md", "docs/**/*.png", "benchmarks/*.md", "benchmarks/*.png"


def on_config(config):
    """Makes the menu from the headings and lists of the table of contents."""
    config.nav = [{"meshtwin": "README.md"}, {"Contents": CONTENTS}]
    for section in re.split(r"^## ", (ROOT / CONTENTS).read_text("utf-8"), flags=re.M)[1:]:
        links = re.findall(r"^- \[(.*?)\]\((.*?)\)", section, re.M)
        pages = [{title: posixpath.normpath(f"docs/{link}")} for title, link in links]
        config.nav.append({section.splitlines()[0]: pages})


def on_files(files, config):
    theme = [each for each in files if each.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in sorted(ROOT.glob(pattern))]
    return Files([*theme, *(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)])
