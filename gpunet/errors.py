"""The errors gpunet raises. Each message names the thing, the cause and the way out."""


class GpunetError(Exception):
    """Any failure that the user can put right. The CLI prints these as one line."""


class DataError(GpunetError, ValueError):
    """Samples, labels or a data file cannot be used."""


class FarFeatureError(DataError):
    """A feature lies far from its training values. It holds the feature's index."""

    feature = 0


class DownloadError(GpunetError, OSError):
    """No mirror delivered a data set."""


class NetworkError(GpunetError, ValueError):
    """A network's layers or parameters do not fit together."""


class SettingError(GpunetError, ValueError):
    """A setting is unknown, out of range, or at odds with another."""


class LimitError(GpunetError, ValueError):
    """Something is larger than a stated limit, or than the memory at hand."""


class DeviceError(GpunetError, RuntimeError):
    """The GPU that was asked for is missing or does not work."""


class CudaError(DeviceError):
    """A GPU failed while it worked. After most such errors, CUDA works only in a new process."""


class ModelFileError(GpunetError, ValueError):
    """A model or checkpoint cannot be read or written."""


class WriteError(ModelFileError):
    """A file cannot be written, and what was there is unchanged."""


class DivergenceError(GpunetError, ArithmeticError):
    """The loss or the parameters stopped being finite."""


class MissingExtraError(GpunetError, ImportError):
    """A feature needs a library that is not installed."""


class WorkerError(GpunetError, RuntimeError):
    """A sweep lost its workers, or cannot reach them."""


class OtherRunError(SettingError):
    """A checkpoint that belongs to other data or settings."""
