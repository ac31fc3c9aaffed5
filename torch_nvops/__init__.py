"""TensorRT's activation, unary and fill layers, maxout and eager elementwise fusion for PyTorch."""

from ._activations import activation, clip, elu, gelu_erf, gelu_tanh, hard_sigmoid, hard_swish, leaky_relu, leaky_relu_max, mish, relu, scaled_tanh, selu, sigmoid, silu, softplus, softsign, tanh, thresholded_relu
from ._backends import backend
from . import nn
from ._dropout import dropout
from ._fusion.fuse import fuse
from ._gated import bias_activation, geglu, reglu, swiglu
from ._enums import ActivationType, FillOperation, UnaryOperation
from ._unary import abs, acos, acosh, asin, asinh, atan, atanh, ceil, cos, cosh, erf, exp, floor, isinf, isnan, log, logical_not, neg, recip, round, sign, sin, sinh, sqrt, tan, unary

__all__ = ['nn', 'dropout', 'fuse', 'bias_activation', 'geglu', 'reglu', 'swiglu', 'ActivationType', 'FillOperation', 'UnaryOperation', 'abs', 'acos', 'acosh', 'activation', 'asin', 'asinh', 'atan', 'atanh', 'backend', 'ceil', 'clip', 'cos', 'cosh', 'elu', 'erf', 'exp', 'floor', 'gelu_erf', 'gelu_tanh', 'hard_sigmoid', 'hard_swish', 'isinf', 'isnan', 'leaky_relu', 'leaky_relu_max', 'log', 'logical_not', 'mish', 'neg', 'recip', 'relu', 'round', 'scaled_tanh', 'selu', 'sigmoid', 'sign', 'silu', 'sin', 'sinh', 'softplus', 'softsign', 'sqrt', 'tan', 'tanh', 'thresholded_relu', 'unary']
