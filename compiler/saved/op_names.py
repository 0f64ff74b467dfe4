"""The allowlist of ATen ops that a file may name. All are pure tensor ops. Names are added, and never removed."""

_POINTWISE = """
    __lshift__ __rshift__ _conj_physical _prelu_kernel abs acos acosh add addcdiv addcmul angle asin asinh atan atan2
    atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp
    clamp_max clamp_min complex conj_physical copysign cos cosh deg2rad digamma div elu eq erf erfc erfinv exp exp2
    expm1 floor floor_divide fmax fmin fmod frac frexp gcd ge gelu gelu_backward glu gt hardshrink hardsigmoid
    hardswish hardtanh heaviside hypot i0 igamma igammac isinf isnan isneginf isposinf lcm ldexp le leaky_relu lerp
    lgamma log log10 log1p log2 log_sigmoid_forward logaddexp logaddexp2 logical_and logical_not logical_or logical_xor
    logit lt masked_fill maximum minimum mish mul mvlgamma nan_to_num ne neg nextafter polar polygamma pow rad2deg
    reciprocal relu remainder round rrelu_with_noise_functional rsqrt rsub sgn sigmoid sign signbit silu sin sinc sinh
    softplus softshrink special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
    special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_entr special_erfcx
    special_hermite_polynomial_h special_hermite_polynomial_he special_i0e special_i1 special_i1e
    special_laguerre_polynomial_l special_legendre_polynomial_p special_log_ndtr special_modified_bessel_i0
    special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri
    special_spherical_bessel_j0 special_xlog1py special_zeta sqrt sub tan tanh threshold trunc where xlogy
"""
_SHAPES = """
    _conj _neg_view _reshape_alias _to_copy _unsafe_view alias alias_copy as_strided_scatter block_diag cat
    channel_shuffle clone col2im constant_pad_nd copy detach diag_embed diagonal diagonal_copy diagonal_scatter expand
    expand_copy flip im2col lift_fresh lift_fresh_copy narrow_copy permute permute_copy pixel_shuffle pixel_unshuffle
    reflection_pad1d reflection_pad2d reflection_pad3d repeat replication_pad1d replication_pad2d replication_pad3d
    reshape roll rot90 select select_copy select_scatter slice slice_copy slice_scatter split split_with_sizes
    split_with_sizes_copy squeeze squeeze_copy stack t t_copy transpose transpose_copy tril triu unbind unbind_copy
    unfold unfold_backward unfold_copy unsafe_split unsafe_split_with_sizes unsqueeze unsqueeze_copy view
    view_as_complex view_as_real view_copy
"""
_CREATION = """
    arange bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye fft_fftfreq fft_rfftfreq
    fill full full_like hamming_window hann_window kaiser_window linspace logspace new_empty new_empty_strided new_full
    new_ones new_zeros ones ones_like scalar_tensor tril_indices triu_indices zero zeros zeros_like
"""
_RANDOM = """
    bernoulli cauchy exponential geometric log_normal multinomial native_dropout normal normal_functional poisson rand
    rand_like randint randint_like randn randn_like random randperm uniform
"""
_LOOKUPS = """
    _embedding_bag _embedding_bag_forward_only bucketize embedding embedding_renorm gather index index_add index_copy
    index_fill index_put index_reduce index_select isin masked_scatter nonzero_static put repeat_interleave scatter
    scatter_add scatter_reduce searchsorted take
"""
_REDUCTIONS = """
    _log_softmax _safe_softmax _softmax all amax amin aminmax any argmax argmin count_nonzero cummax cummin cumprod
    cumsum dist histc histogram kthvalue linalg_vector_norm logcumsumexp logsumexp max mean median min mode nanmedian
    nansum norm prod renorm sort std std_mean sum topk trace var var_mean
"""
_LAYERS = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _batch_norm_no_update _batch_norm_with_update_functional _fused_rms_norm
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _thnn_fused_gru_cell _thnn_fused_lstm_cell _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d _weight_norm_interface adaptive_max_pool2d adaptive_max_pool3d
    affine_grid_generator avg_pool2d avg_pool3d convolution cudnn_affine_grid_generator cudnn_batch_norm
    cudnn_grid_sampler fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine_cachemask
    fractional_max_pool2d fractional_max_pool3d grid_sampler_2d grid_sampler_3d layer_norm max_pool2d
    max_pool2d_with_indices max_pool3d max_pool3d_with_indices max_unpool2d max_unpool3d miopen_batch_norm
    native_batch_norm native_group_norm native_layer_norm upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss multi_margin_loss
    multilabel_margin_loss_forward nll_loss2d_forward nll_loss_forward smooth_l1_loss soft_margin_loss
"""
_ALGEBRA = """
    _addmm_activation _cdist_forward _euclidean_dist _fft_c2c _fft_c2r _fft_r2c _int_mm _linalg_det _linalg_eigh
    _linalg_slogdet _linalg_solve_ex _linalg_svd _pdist_forward _scaled_mm _trilinear addbmm addmm addmv addr baddbmm
    bmm cholesky_inverse cholesky_solve dot geqrf linalg_cholesky_ex linalg_cross linalg_eig linalg_householder_product
    linalg_inv_ex linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_pinv linalg_qr
    linalg_solve_triangular lu_unpack mm mv ormqr triangular_solve vdot _grouped_mm _weight_int4pack_mm
"""
_CHECKS = "_assert_async _linalg_check_errors"

ATEN_OPS = frozenset(
    " ".join(
        [_POINTWISE, _SHAPES, _CREATION, _RANDOM, _LOOKUPS, _REDUCTIONS, _LAYERS, _LOSSES, _ALGEBRA, _CHECKS]
    ).split()
)

VALUE_CHECKED_OPS = frozenset(
    f"""{_LOOKUPS} {_LOSSES} {_CHECKS}
    _linalg_eigh _linalg_svd bernoulli cholesky_inverse fake_quantize_per_channel_affine_cachemask histc histogram
    linalg_eig linalg_lu_solve linalg_pinv lu_unpack max_unpool2d max_unpool3d multinomial mvlgamma normal poisson
    triangular_solve _grouped_mm
    """.split()
)
"""Those that raise on some values of their tensors. `DIVISIONS` do so on integers."""
DIVISIONS = frozenset({"div", "floor_divide", "fmod", "remainder"})

WORDS = frozenset(
    {"none", "tanh", "floor", "trunc", "left", "right", "L", "U", "reduced", "complete", "r"}
    | {"add", "multiply", "sum", "prod", "mean", "amax", "amin", "gesvd", "gesvdj", "gesvda"}
)
"""The allowed string arguments. Assertion messages are exempt, since they never reach a kernel."""
