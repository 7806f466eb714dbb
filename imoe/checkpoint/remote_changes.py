"""Changes to a mirror, each in an order that a kill at any moment cannot spoil."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from imoe import storage
from imoe.checkpoint.manifest import MANIFEST
from imoe.checkpoint.remote import WITHDRAWN
from imoe.errors import RunError


def make_folder(store: Any, path: str) -> None:
    """Object stores have no folders, and asking one for a folder may create a bucket."""
    if not store.async_impl:
        store.makedirs(path, exist_ok=True)


class DeleteDenied(RunError):
    """A store that keeps a file which it was asked to delete."""


def remove(store: Any, path: str, proceed: Callable[[], None] = lambda: None) -> None:
    """Deletes a checkpoint, without ever leaving part of it with a manifest.

    Args:
        store: The file system.
        path: The checkpoint's folder.
        proceed: Is called before each change to the store, and may raise.
    """
    names = storage.listing(store, path)
    for name in sorted(names, key=lambda name: name != MANIFEST):
        proceed()
        _delete(store, f'{path}/{name}', verify=name == MANIFEST)
    if not store.async_impl:
        for emptied in f'{path}/records', path:
            proceed()
            with suppress(OSError):
                store.rmdir(emptied)


def _delete(store: Any, path: str, verify: bool) -> None:
    try:
        # Unlike `rm`, this expands no pattern, and is no bulk delete, whose errors s3fs ignores.
        store.rm_file(path)
    except FileNotFoundError:
        return
    except Exception as error:
        if storage.is_access_denied(error):
            raise DeleteDenied(storage.describe(error)) from None
        raise
    if verify and store.exists(path):
        raise DeleteDenied('the file is still there')


def copy_aside(store: Any, path: str, proceed: Callable[[], None] = lambda: None) -> None:
    """Copies a checkpoint to the mirror's ``set_aside`` folder, where no resume looks for it."""
    root, _, name = path.rsplit('/', 2)
    files = sizes(store, path)
    if not has_manifest(files):  # An earlier attempt has come further.
        return
    taken = {other.partition('/')[0] for other in storage.listing(store, f'{root}/set_aside')}
    choices = (name, *(f'{name}.{number}' for number in range(2, len(taken) + 2)))
    target = f'{root}/set_aside/{next(choice for choice in choices if choice not in taken)}'
    for file in sorted(files, key=lambda file: file == MANIFEST):
        proceed()
        make_folder(store, f'{target}/{file}'.rpartition('/')[0])
        store.cp_file(f'{path}/{file}', f'{target}/{file}')


def withdraw(store: Any, path: str, proceed: Callable[[], None] = lambda: None) -> str | None:
    """Keeps every resume away from a checkpoint. Returns the store's reason if it would not delete it."""
    try:
        remove(store, path, proceed)
    except DeleteDenied as denial:
        proceed()
        store.pipe_file(f'{path}/{MANIFEST}', WITHDRAWN)
        return str(denial)
    return None


def sizes(store: Any, path: str) -> dict[str, int]:
    """The size of each file below a folder, by relative name."""
    return {name: details['size'] for name, details in storage.listing(store, path).items()}


def has_manifest(files: Mapping[str, int], folder: str = '') -> bool:
    """Whether these ``sizes`` show a checkpoint that counts. ``folder`` is empty, or ends in a slash."""
    return folder + MANIFEST in files and files[folder + MANIFEST] != len(WITHDRAWN)


def abort_uploads(store: Any, path: str) -> None:
    """Aborts the multipart uploads that killed runs left in an S3 mirror. No listing shows them."""
    if 's3' not in store.protocol:
        return
    bucket, key, _ = store.split_path(path)
    for folder in 'checkpoints', 'set_aside':
        prefix = f'{key}/{folder}/'.lstrip('/')
        more = True
        while more:  # s3fs's own helpers see one page, and cover the whole bucket.
            page = store.call_s3('list_multipart_uploads', Bucket=bucket, Prefix=prefix)
            uploads = [upload for upload in page.get('Uploads', []) if upload['Key'].startswith(prefix)]
            for upload in uploads:
                store.call_s3(
                    'abort_multipart_upload', Bucket=bucket, Key=upload['Key'], UploadId=upload['UploadId']
                )
            more = bool(uploads and page.get('IsTruncated'))
