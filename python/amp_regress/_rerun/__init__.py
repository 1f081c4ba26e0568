"""Runs training again from the same state, with another precision, scaler or fix.

A fix is run as a patch wherever `_patches` can write one. For the controls, and for a change that
has no patch, a rerun leaves the user's code as it is, and intercepts its calls:

- For another precision, it changes the dtype of the autocast regions. Without any, it changes the
  loop's own casts and 16-bit weights, or else adds autocast.
- For another scaler, it adjusts the loop's GradScaler, or scales inside each backward pass.
- For modules in fp32, the core tries the one at fault, then all of that name, and then bisects.
- For other fp8 scales, or layers in bf16, it keeps each tensor's values from before its cast to
  fp8. The product then divides the loop's scales out, and uses the new scales or bf16.
"""
