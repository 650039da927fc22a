"""The C++ functions by which machine code reads `torch.backends.mkldnn.enabled`."""

GLOBAL_CONTEXT = "_ZN2at13globalContextEv"  # at::globalContext()
IS_ENABLED = "_ZNK2at7Context17userEnabledMkldnnEv"  # at::Context::userEnabledMkldnn() const
