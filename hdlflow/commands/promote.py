"""The `promote` command: move the champion alias to a better version, or roll it back."""

import re

from hdlflow.commands.steps.models import describe_model, load_classifier
from hdlflow.commands.steps.promotion import PromotionResult, log_promotion, try_promotion
from hdlflow.errors import InputError
from hdlflow.options import ModelSource
from hdlflow.tracking import registry
from hdlflow.tracking.aliases import roll_back_champion
from hdlflow.tracking.registry import ModelVersion
from hdlflow.tracking.runs import start_run


def run_promote(*, model: ModelSource, force: bool, rollback: bool) -> PromotionResult:
    """Promote the registered version `model`, or raise InputError with the reason against it."""
    uri = describe_model(model)
    if rollback:
        return _roll_back(re.split("[@/]", uri.removeprefix("models:/"))[0])
    model_version = registry.resolve_model_version(uri)
    if model_version is None:
        raise InputError(
            f"`model` must be a registered version such as models:/NAME/3, not {uri!r}."
        )
    classifier = load_classifier(model_version.uri)
    params = {"model": model_version.uri, "force": force}
    with start_run(f"promote {model_version.name}/{model_version.version}", params) as run:
        result = try_promotion(run, model_version, classifier, force=force)
    if not result.promoted:
        hint = f" To promote it anyway, run: {result.force_command}" if result.can_force else ""
        raise InputError(f"{result}{hint}")
    return result


def _roll_back(name: str) -> PromotionResult:
    registry.check_registered(name)
    with start_run(f"roll back {name}", {"model": name, "rollback": True}) as run:
        demoted_version, restored_version = roll_back_champion(name)
        tags = {"promotion": f"rolled back to version {restored_version}"}
        registry.set_version_tags(ModelVersion(name, demoted_version), tags)
        reason = f"rolled back from version {demoted_version}"
        result = PromotionResult(ModelVersion(name, restored_version), True, reason)
        log_promotion(run, result)
    return result
