"""Lays the site out as the repository is, so that the same relative links work in both."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import rtkernels

ROOT = Path(__file__).parents[1]
# What pages may link to outside docs/.
_ROOT_FILES = ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "LICENSE", "NOTICE")
_FOLDERS = ("examples", "notebooks")
_FOLDER_LINK = re.compile(rf"\]\(((?:\.\./)*(?:{'|'.join(_FOLDERS)}))/?\)")
_API_MARK = "<!-- every public package -->"


def _listed(nav: Any) -> set[str]:
    if isinstance(nav, str):
        return {nav}
    return {page for entry in (nav.values() if isinstance(nav, dict) else nav) for page in _listed(entry)}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    paths = [name for name in _ROOT_FILES if (ROOT / name).exists()]
    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
        paths.append(f"docs/{file.src_uri}")
    if unlisted := sorted({path for path in paths if path.endswith(".md")} - _listed(config.nav)):
        config.nav.append({"More": unlisted})
    for folder in _FOLDERS:
        names = sorted(path.name for path in (ROOT / folder).glob("*.*") if path.is_file())
        paths += [f"{folder}/{name}" for name in names]
        index = "\n".join([f"# {folder}\n", *(f"- [{name}]({name})" for name in names)])
        files.append(File.generated(config, f"{folder}/index.md", content=index))
    for path in paths:
        files.append(File(path, str(ROOT), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    packages = ["rtkernels", *(f"rtkernels.{name}" for name in rtkernels._SUBPACKAGES)]
    markdown = markdown.replace(_API_MARK, "\n\n".join(f"::: {package}" for package in packages))
    return _FOLDER_LINK.sub(r"](\1/index.md)", markdown)
