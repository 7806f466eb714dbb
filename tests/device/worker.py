"""The program of each process that ``Ranks`` starts."""

import faulthandler
import os
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Connection

import torch

from imoe.parallel.joining import joining
from imoe.parallel.layout import Layout
from tests.device.syncs import WARNING


def serve():
    kind, descriptor = sys.argv[1:]
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF)
    warnings.filterwarnings('ignore', WARNING)
    backend = _set_up_card() if kind == 'gpu' else _set_up_simulation()
    local_rank = int(os.environ['RANK']) % torch.cuda.device_count()
    os.environ['LOCAL_RANK'] = str(local_rank)
    torch.cuda.set_device(local_rank)
    connection = Connection(int(descriptor))
    with joining(Layout(), torch.device('cuda', local_rank), backend, timeout=600):
        while True:
            function, args = connection.recv()
            try:
                connection.send((None, function(*args)))
            except BaseException:
                connection.send((traceback.format_exc(), None))


def _set_up_card():
    torch.backends.cudnn.allow_tf32 = False  # fp32 convolutions are compared with the CPU's.
    if int(os.environ['WORLD_SIZE']) > torch.cuda.device_count():
        # NCCL refuses two ranks on one card, unless it takes them for two machines.
        os.environ['NCCL_HOSTID'] = f'rank{os.environ["RANK"]}'
        os.environ['NCCL_IB_DISABLE'] = '1'
    os.environ['NCCL_SOCKET_IFNAME'] = 'lo'
    os.environ.setdefault('NCCL_DEBUG', 'WARN')
    return 'nccl'


def _set_up_simulation():
    from tests.device import simulated

    simulated.install()
    return simulated.BACKEND
