"""A whole job: search, train, score, export and report. Each part is done once."""

from reid_nas.export.writer import write_onnx
from reid_nas.jobs.opening import Request, open_run, working_in
from reid_nas.jobs.training import train_and_export
from reid_nas.models.file import load_model
from reid_nas.nas.supernet import search_supernet
from reid_nas.nas.trials import search_trials
from reid_nas.report.page import refresh_page
from reid_nas.results import Result
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.progress import log


def run_job(request: Request, folder: RunFolder) -> Result:
    """Returns `metrics.json`, or `search.json` if the job ends there."""
    if not request.trains and request.config.train.is_given:
        raise InputError(
            "This config names an architecture to train, so there is nothing to search. Use train."
        )
    goal = folder.metrics if request.trains else folder.search
    with working_in(folder, request.config) as runtime:
        once = runtime.dist_env.on_rank0
        plan, inputs = once(lambda: open_run(request, folder, runtime.device))
        if once(lambda: _is_finished(folder) if request.trains else goal.exists()):
            log.info(f"{folder} is already finished.")
        else:
            if plan.arch is None and not once(folder.search.exists):
                (search_trials if plan.trials else search_supernet)(plan, inputs.sources, runtime, folder)
            if request.trains:
                train_and_export(plan, inputs, runtime, folder)
        once(lambda: refresh_page(folder))
        return dict(once(goal.read) or {})


def _is_finished(folder: RunFolder) -> bool:
    """Also writes again what was deleted, from the model or from the last checkpoint."""
    if not folder.metrics.exists():
        return False
    if not folder.model_file.exists():
        if folder.checkpoint_files("train")[0].exists():
            return False
        raise InputError(f"{folder} has lost its model and its checkpoints. Train again with another --out.")
    if not (folder.onnx_file.exists() and folder.arch_file.exists()):
        network, size = load_model(folder.model_file)
        network.arch.save(folder.arch_file)
        write_onnx(network, size, folder.onnx_file)
    return True
