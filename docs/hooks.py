"""Gives the site the repository's own layout, so that the same links work in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PATTERNS = (
    *("README.md", "CHANGELOG.md", "LICENSE", "lightning_xai/dashboard/page/vendor/LICENSES.txt"),
    *("docs/**/*.md", "docs/pictures/*", "callbacks/*", "examples/*.py"),
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    of_the_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT).as_posix() for pattern in PATTERNS for path in ROOT.glob(pattern)]
    ours = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    return Files(ours + of_the_theme)
