"""A config from the Hugging Face hub. Nothing else of a repository is fetched."""

from __future__ import annotations

import logging
from pathlib import Path

from planner.errors import PlannerError

HUB_ID = r"^\w[\w.-]*/[\w.-]+(@\w[\w./-]*)?$"  # owner/name, and perhaps @ a branch, tag or commit
TIMEOUT_S = 5
_BY_HAND = "download its config.json and pass that file."


def fetch_config(hub_id: str, hint: str = "") -> Path:
    """The path of the config in the hub's cache, which also serves when the hub is out of reach."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub import try_to_load_from_cache as cached

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    repository, _, typed = hub_id.partition("@")
    revision = typed or None
    try:
        # The download retries a dead connection for many seconds; this request does not.
        get_hf_file_metadata(hf_hub_url(repository, constants.CONFIG_NAME, revision=revision), timeout=TIMEOUT_S)
        return Path(hf_hub_download(repository, constants.CONFIG_NAME, revision=revision, etag_timeout=TIMEOUT_S))
    except Exception as error:  # its HTTP library, and so the class of a network error, varies between releases
        failure = error
    if not isinstance(failure, errors.HFValidationError) and isinstance(
        path := cached(repository, constants.CONFIG_NAME, revision=revision), str
    ):
        return Path(path)
    raise _explained(failure, hub_id, hint)


def _explained(failure: Exception, hub_id: str, hint: str) -> PlannerError:
    from huggingface_hub import errors

    repository, _, revision = hub_id.partition("@")
    if isinstance(failure, errors.GatedRepoError):
        remedy = f"Accept its licence on the hub and set HF_TOKEN, or {_BY_HAND}"
        return PlannerError("gated_model", f"{hub_id} is gated on the Hugging Face hub.", remedy)
    if isinstance(failure, errors.RevisionNotFoundError):
        message = f"{repository} has no branch, tag or commit '{revision or 'main'}' on the Hugging Face hub."
        return PlannerError("unknown_model", message, f"Name one that it has, as {repository}@REVISION.")
    if isinstance(failure, errors.RepositoryNotFoundError | errors.EntryNotFoundError | errors.HFValidationError):
        message = f"{hub_id} is not a file, and the Hugging Face hub has no config.json under that id."
        return PlannerError(
            "unknown_model", message, f"{hint or 'Check the spelling.'} A private model needs HF_TOKEN."
        )
    if isinstance(failure, errors.HfHubHTTPError) and (status := failure.response.status_code) in (401, 403):
        fault = "does not accept your token" if status == 401 else f"does not let your token read {repository}"
        remedy = f"Set HF_TOKEN to a valid token that may read it, or {_BY_HAND}"
        return PlannerError("bad_token", f"The Hugging Face hub {fault} (HTTP {status}).", remedy)
    cause = " ".join(str(failure).split())[:120].rstrip(".") or type(failure).__name__
    message = f"{hub_id} is not a file or a built-in model, and the Hugging Face hub cannot be reached ({cause})."
    return PlannerError("hub_unreachable", message, f"{hint} Check the network, or {_BY_HAND}".strip())
