"""Names of mosaicml-streaming that are left out. Each says what to use."""

from typing import Any, NoReturn


class _LeftOut:
    """Importing one is harmless, so that a program that never builds it still runs."""

    _cure: str

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        cls.get()

    @classmethod
    def get(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"mds-streaming has no {cls.__name__}. {cls._cure}")

    direct_download = get


def left_out(name: str, cure: str) -> type[Any]:
    return type(name, (_LeftOut,), {"_cure": cure})


def refuse_hooks(subject: object, names: str, cure: str) -> None:
    """A subclass written for mosaicml-streaming may override what is never called here."""
    for name in names.split():
        if hasattr(subject, name):
            raise NotImplementedError(
                f"{type(subject).__name__} defines `{name}`, which mds-streaming would never use. "
                f"Remove or rename it. {cure}"
            )


def no_ready_made_datasets(module: str, example: str) -> ImportError:
    return ImportError(
        f"mds-streaming has no ready-made datasets or converters in {module}. Read the same "
        f"shards with StreamingDataset, and {example} in `.map(function)` or in a subclass's "
        "`__getitem__`. Write new shards with `mds convert` or MDSWriter.",
        name=module,
    )


_USE_MDS = (
    "Use MDSWriter with the same `columns` and `out`, and 'float64' in place of 'float'. "
    "`mds export` turns a dataset into text."
)
CSVWriter = left_out("CSVWriter", _USE_MDS)
"""Left out: building one raises NotImplementedError. Use MDSWriter."""
JSONWriter = left_out("JSONWriter", _USE_MDS)
"""Left out: building one raises NotImplementedError. Use MDSWriter."""
TSVWriter = left_out("TSVWriter", _USE_MDS)
"""Left out: building one raises NotImplementedError. Use MDSWriter."""
XSVWriter = left_out("XSVWriter", _USE_MDS)
"""Left out: building one raises NotImplementedError. Use MDSWriter."""
