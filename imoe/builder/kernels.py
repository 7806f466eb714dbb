"""One backend of ``imoe.ops`` for all ranks of a run, and for all its resumes: each rounds differently."""

from contextlib import AbstractContextManager

from imoe.checkpoint import Checkpoint
from imoe.errors import UserError
from imoe.logs import logger
from imoe.ops import backends
from imoe.parallel import World


def keeping_backend(world: World, checkpoint: Checkpoint | None = None) -> AbstractContextManager[None]:
    """Choose the backend, log it, and hold to it. A collective.

    A resumed ``checkpoint`` keeps its backend, unless ``IMOE_OPS`` names another.
    """
    device = world.device
    candidates = backends.candidates(device)
    stored = checkpoint.state(at='run').get('ops', {}).get(device.type) if checkpoint else None

    def own_choice() -> str:
        fixed = backends.fixed_backend()
        if fixed and fixed not in candidates:
            accepted = ', '.join(('auto', *candidates))
            raise UserError(f'IMOE_OPS={fixed} is set, but a run on {device.type} takes one of {accepted}.')
        return stored if stored and not fixed else backends.backend(device)

    name = max(world.gather(world.each(own_choice)), key=candidates.index)  # The slowest that a rank chose.

    def load() -> None:
        if reason := backends.failure(device, name):
            user = 'This run has so far used' if name == stored else 'Another rank uses'
            raise UserError(
                f'{user} the {name} backend of the expert op, which cannot be used here, because {reason}. '
                'Fix that, or set IMOE_OPS=torch to go on with slower kernels that round differently.'
            )

    world.each(load)
    logger.info(f'ops: {name}')
    if stored and name != stored:
        logger.warning(f'IMOE_OPS changes the backend from {stored} to {name}, which rounds differently.')
    elif stored and name != candidates[0]:
        logger.info(f'A resumed run keeps its backend. IMOE_OPS={candidates[0]} asks for the fastest.')
    return backends.holding(device, name)
