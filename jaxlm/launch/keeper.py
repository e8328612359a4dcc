"""Gives a run its identity, and writes what its folder holds besides records and arrays."""

from collections.abc import Mapping

from jaxlm.convert.bases import FrozenRef, write_bases
from jaxlm.convert.stored import StoredModel
from jaxlm.errors import UserError
from jaxlm.files import write_bytes
from jaxlm.launch.settings.objective import read_kept_models
from jaxlm.launch.settings.resolve import ResolvedRun
from jaxlm.launch.start.request import sweep_trial
from jaxlm.runs.description import Description, persistent_config
from jaxlm.runs.folder import CATALOG, FIRST_RELEASE_SETTINGS, SETTINGS, new_id
from jaxlm.tokenizer.base import Tokenizer


class FolderKeeper:
    """A new run is written down at once. A resume waits for its first checkpoint, so one that fails changes nothing."""

    def __init__(self, resolved: ResolvedRun, tokenizer: Tokenizer, rival: Description | None) -> None:
        """`rival` is the start that holds the mirror, and has no checkpoint there."""
        self._resolved, self._tokenizer = resolved, tokenizer
        self._is_written = False
        self.description = _describe_resume(resolved) if resolved.is_resume else _describe_start(resolved, rival)

    def begin(self) -> None:
        run, origin = self._resolved.run, self._resolved.origin
        if self._resolved.is_resume:
            kept = read_kept_models(run)
            if self._resolved.frozen_models.keys() - kept.keys():  # now, as its source may be gone by the first save
                self._write_bases(kept | self._resolved.frozen_models)
            return
        if run.is_run():
            run.clear()
        self._write()
        self._write_bases(self._resolved.frozen_models)
        if origin.generation_config:
            run.write_generation_config(origin.generation_config)
        layout = origin.models[0].layout if origin.models else None
        run.write_layout(origin.folder.layout() if origin.folder else layout and layout.keys_alone())
        if origin.folder and origin.stored and not (origin.folder.checkpoint(origin.progress.step) / SETTINGS).exists():
            write_bytes(run.path / FIRST_RELEASE_SETTINGS, origin.stored.to_bytes())

    def require_folder(self) -> None:
        self._resolved.run.require_id(self.description.id)

    def collect_files(self) -> Mapping[str, bytes]:
        self.require_folder()
        return {SETTINGS: self.description.to_bytes(), CATALOG: self._resolved.catalog.to_bytes()}

    def prepare_folder(self) -> None:
        self.require_folder()
        if not self._is_written:
            self._write()

    def _write(self) -> None:
        resolved, tokenizer = self._resolved, self._tokenizer
        run, origin, is_new = resolved.run, resolved.origin, not resolved.is_resume
        run.write_description(self.description)
        run.write_pins(resolved.pins)
        if is_new or origin.tokenizer is None or origin.tokenizer.chat_template != tokenizer.chat_template:
            run.write_tokenizer(tokenizer)
        self._is_written = True

    def _write_bases(self, frozen: Mapping[FrozenRef, StoredModel]) -> None:
        resolved = self._resolved
        write_bases(resolved.run, resolved.origin.models if resolved.config.adapter.kind != "none" else (), frozen)


def _describe_resume(resolved: ResolvedRun) -> Description:
    before, step = resolved.run.description(), resolved.progress.step
    config, code = persistent_config(resolved.config), resolved.request.code.names
    since = min(before.since, step) if (config, code) == (before.config, before.code) else step
    return Description(config, before.id, code, resolved.uncut_stages, since, before.failed_starts, before.hub_base)


def _describe_start(resolved: ResolvedRun, rival: Description | None) -> Description:
    """The same command again is the same run, in this folder or on a new machine."""
    run, fresh = resolved.run, resolved.request.fresh
    config, code = persistent_config(resolved.config), resolved.request.code.names
    run_id, failed = sweep_trial() or new_id(), []
    if run.is_run() and not (fresh and run.steps()):
        before = run.description()
        is_same = (config, code) == (before.config, before.code) and not fresh
        run_id = before.id if is_same else run_id
        failed = [one for one in (*before.failed_starts, before.id) if one != run_id]
    if rival and rival.id not in (run_id, *failed):
        if (config, code) != (rival.config, rival.code):
            raise UserError(
                f"{config.checkpoint.mirror} holds another run, which has no checkpoint yet. "
                "Choose another --checkpoint.mirror or, if that run was given up, delete what is there."
            )
        run_id = rival.id
    origin = resolved.origin
    hub_base = origin.stored.hub_base if origin.stored else next((model.hub_id for model in origin.models), None)
    return Description(config, run_id, code, resolved.uncut_stages, resolved.progress.step, tuple(failed), hub_base)
