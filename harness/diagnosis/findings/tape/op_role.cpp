#include "harness/diagnosis/findings/tape/op_role.h"

#include <map>
#include <string>
#include <utility>

#include "harness/io/names.h"

namespace amp_regress {

Role role_of(std::string_view name) {
  static const auto roles = [] {
    const std::pair<Role, std::string_view> rows[]{
        {Role::copy, "_to_copy copy clone"},
        {Role::add, "add"},
        {Role::sub, "sub"},
        {Role::rsub, "rsub"},
        {Role::mul, "mul"},
        {Role::div, "div"},
        {Role::addcmul, "addcmul"},
        {Role::addcdiv, "addcdiv"},
        {Role::lerp, "lerp"},
        {Role::clamp, "clamp clamp_min clamp_max hardtanh"},
        {Role::move,
         "cat stack repeat flip roll neg where masked_fill masked_select constant_pad_nd tril triu "
         "relu maximum minimum amax amin max min nan_to_num slice_scatter select_scatter"},
        {Role::lookup, "index index_select gather take embedding"},
        {Role::fill,
         "fill zero full full_like new_full scalar_tensor zeros zeros_like new_zeros ones "
         "ones_like new_ones eye empty empty_like empty_strided new_empty new_empty_strided"},
        {Role::random,
         "rand rand_like randn randn_like randint randint_like uniform normal bernoulli random"},
        {Role::periodic, "sin cos polar"},
        {Role::exponential,
         "exp exp2 expm1 sigmoid tanh softplus log_sigmoid_forward "
         "binary_cross_entropy_with_logits"},
        {Role::logarithm, "log log1p log2 log10"},
        {Role::to_whole, "floor ceil round trunc frac"},
        {Role::grid_sample, "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler"},
        {Role::softmax, "_softmax _log_softmax _safe_softmax logsumexp"},
        {Role::spread, "var std var_mean std_mean native_layer_norm"},
        {Role::rank, "argmax argmin topk sort kthvalue"},
        {Role::residual_loss,
         "mse_loss smooth_l1_loss huber_loss mse_loss_backward smooth_l1_loss_backward "
         "huber_loss_backward"},
        {Role::sum, "sum mean"},
        {Role::product,
         "mm addmm bmm baddbmm mv addmv dot convolution _convolution _scaled_mm _grouped_mm"},
        {Role::sequence, "arange linspace"},
        {Role::inner_sum,
         "cumsum index_add scatter_add scatter_reduce index_put _index_put_impl addbmm "
         "embedding_dense_backward"},
        {Role::batch_norm, "native_batch_norm _native_batch_norm_legit _batch_norm_with_update"},
        {Role::fused_adam, "_fused_adam _fused_adamw"},
        {Role::fused_sgd, "_fused_sgd"},
        {Role::unscale, "_amp_foreach_non_finite_check_and_unscale"}};
    std::map<std::string, Role, std::less<>> by_name;
    for (const auto& [role, names] : rows) {
      for (const std::string& one : split(names, ' ')) by_name.emplace(one, role);
    }
    return by_name;
  }();
  const auto found = roles.find(name);
  return found == roles.end() ? Role::other : found->second;
}

}  // namespace amp_regress
