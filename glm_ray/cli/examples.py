"""`glm-ray examples`: copies the example configs and the dashboard out of the package."""

from collections.abc import Iterator
from pathlib import Path

from glm_ray.errors import CommandError

EXAMPLES = Path(__file__).parents[1] / "examples"  # in a checkout, it has links to deploy.yaml and configs/


def _files_in(folder: Path) -> Iterator[Path]:
    """Unlike `rglob`, it follows links."""
    for path in sorted(folder.glob("[!._]*")):
        if path.is_dir():
            yield from _files_in(path)
        elif path.is_file():
            yield path


def copy_examples(folder: Path) -> None:
    """It replaces no file."""
    if not (sources := list(_files_in(EXAMPLES))):
        raise CommandError("This installation has no examples: it was built without deploy.yaml and configs/.")
    for source in sources:
        target = folder / source.relative_to(EXAMPLES)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            is_new = not (target.exists() or target.is_symlink())
            if is_new:
                with target.open("xb") as file:
                    file.write(source.read_bytes())
        except OSError as error:
            raise CommandError(f"Can't write {target}: {error.strerror}.") from None
        print(target if is_new else f"{target} is already there, and was kept.")
