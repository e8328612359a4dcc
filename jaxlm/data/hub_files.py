"""The files of a Hub data set, as `datasets` resolves them, at one fixed revision."""

from typing import Any

from jaxlm import hub
from jaxlm.data.files import DataFile
from jaxlm.data.remote import retried
from jaxlm.errors import UserError


def resolve(name: str, config: str | None, splits: tuple[str, ...], revision: str | None) -> dict[str, Any]:
    """The `urls` of the first of `splits` that exists, each naming the commit, and whether text is `by_line`."""
    import huggingface_hub

    try:
        info = hub.ask(lambda: huggingface_hub.dataset_info(name, revision=revision))
    except ConnectionError as error:
        raise hub.Unreachable(
            f"Cannot reach the data set {name} on the Hugging Face Hub ({error}). "
            "Check the name and the network, and run `hf auth login` for a private or gated data set."
        ) from error
    if (script := f"{name.rpartition('/')[2]}.py") in (file.rfilename for file in info.siblings or ()):
        raise UserError(f"The data set {name} is built by a script, {script}, which is never run. Use a Parquet copy.")

    import datasets

    datasets.disable_progress_bars()
    # `datasets` reads the data set's card and lays out its configs and splits. The rows are then streamed by our own
    # readers, which fetch the text column alone and retry a single range, with pauses that start short.
    builder = retried(lambda: datasets.load_dataset_builder(name, config, revision=info.sha), f"the data set {name}")
    files = {str(split): list(urls) for split, urls in (builder.config.data_files or {}).items()}
    urls = next((files[split] for split in splits if split in files), None)
    if not urls:
        raise UserError(f"The data set {name} has no split {splits[0]}. Its splits: {', '.join(files)}.")
    if unknown := next((url for url in urls if DataFile(url, "").format is None), None):
        raise UserError(f"The data set {name} is stored in a format that jaxlm cannot read: {unknown}.")
    return {"urls": urls, "by_line": getattr(builder.config, "sample_by", None) == "line"}
