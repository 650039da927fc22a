"""Every private name of torch that fxmlir uses, so that a new release breaks one package.

`compilers` and `cuda` are imported by their own names.
"""

# ruff: noqa: F403

from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from fxmlir.torch_internals.dispatch import *
from fxmlir.torch_internals.exporting import *
from fxmlir.torch_internals.modules import *
from fxmlir.torch_internals.serializing import *
from fxmlir.torch_internals.symbolic import *
from fxmlir.torch_internals.tensors import *
from fxmlir.torch_internals.trees import *
