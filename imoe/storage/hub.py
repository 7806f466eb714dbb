"""Why the Hugging Face hub did not give something."""

from imoe.storage.failures import causes, status_of
from imoe.storage.paths import redact

_TOKEN = 'set HF_TOKEN to a token of an account that may read it'


def hub_reason(error: BaseException) -> str:
    """One line, without a final full stop, for any error of ``huggingface_hub`` or ``datasets``.

    The client's own messages open with a request id and a URL, and give the cause last.
    """
    from huggingface_hub.utils import GatedRepoError, RepositoryNotFoundError

    for cause in causes(error):
        said = _one_line(getattr(cause, 'server_message', None) or '')
        quote = f' ({said})' if said else ''
        if isinstance(cause, GatedRepoError):
            return f'the repository is gated{quote}. Accept its terms on the hub, and {_TOKEN}'
        if isinstance(cause, RepositoryNotFoundError):
            return f'there is no such repository, or it is private. If it is, {_TOKEN}'
        if status_of(cause) in (401, 403):
            return f'access was denied{quote}. Check the login, or {_TOKEN}'
    return _one_line(str(error))


def _one_line(text: str) -> str:
    return redact(' '.join(text.split()))[:600].rstrip('.')
