"""Variable shapes in JAX: the same answer as per-shape `jax.jit`, with a handful of compiles."""

from polyshape import buckets, ops
from polyshape._capabilities import capabilities
from polyshape._compare import compare
from polyshape._export import export
from polyshape._exported import from_exported
from polyshape._generator import Generator
from polyshape._jit import jit
from polyshape._keras import use_in_keras
from polyshape._load import load
from polyshape._model import Model
from polyshape._save import save
from polyshape._vmap import vmap
from polyshape.bucketing.custom import register_padding, with_padding
from polyshape.bucketing.policies import Policy
from polyshape.inputs.dim import Dim
from polyshape.inputs.ragged import Ragged
from polyshape.lowering.errors import (
    ArtifactError,
    BusyError,
    CheckError,
    Error,
    ExportError,
    FallbackWarning,
    RefinementError,
    ShapeError,
    SpecError,
    Suggestion,
)
from polyshape.lowering.rules.custom_calls import register_shape_function
from polyshape.ragged.stacking import stack, unstack
from polyshape.runtime.arrays.padded import Padded
from polyshape.version import VERSION

__version__ = VERSION

__all__ = [
    "ArtifactError",
    "BusyError",
    "CheckError",
    "Dim",
    "Error",
    "ExportError",
    "FallbackWarning",
    "Generator",
    "Model",
    "Padded",
    "Policy",
    "Ragged",
    "RefinementError",
    "ShapeError",
    "SpecError",
    "Suggestion",
    "buckets",
    "capabilities",
    "compare",
    "export",
    "from_exported",
    "jit",
    "load",
    "ops",
    "register_padding",
    "register_shape_function",
    "save",
    "stack",
    "unstack",
    "use_in_keras",
    "vmap",
    "with_padding",
]
