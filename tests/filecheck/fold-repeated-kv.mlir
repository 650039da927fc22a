// RUN: fxmlir-opt %s --effects --fold-repeated-kv | FileCheck %s

!q = tensor<6x5x8xf32>
!k = tensor<2x8x7xf32>
!all = tensor<6x8x7xf32>
!scores = tensor<6x5x7xf32>

// CHECK-LABEL: @heads_that_share_a_key_are_stacked
// CHECK-SAME: (%[[Q:[^:]+]]: {{[^%]+}}%[[K:[^:]+]]:
// CHECK-NEXT: %[[TALL:.+]] = "aten.reshape.default"(%[[Q]]) {{.*}} -> tensor<2x15x8xf32>
// CHECK-NEXT: %[[PRODUCT:.+]] = "aten.matmul.default"(%[[TALL]], %[[K]])
// CHECK-NEXT: "aten.reshape.default"(%[[PRODUCT]]) {{.*}} -> tensor<6x5x7xf32>
func.func @heads_that_share_a_key_are_stacked(%q: !q, %k: !k) -> !scores {
  %all = "aten.repeat_interleave.self_int"(%k) {repeats = 3, dim = 0} : (!k) -> !all
  %scores = "aten.bmm.default"(%q, %all) : (!q, !all) -> !scores
  return %scores : !scores
}

// CHECK-LABEL: @key_overwritten_in_between_stays_repeated
// CHECK: "aten.repeat_interleave.self_int"
// CHECK: "aten.bmm.default"
func.func @key_overwritten_in_between_stays_repeated(%q: !q, %k: !k) -> !scores {
  %all = "aten.repeat_interleave.self_int"(%k) {repeats = 3, dim = 0} : (!k) -> !all
  %write = "aten.neg_.default"(%k) {fx.writes = [0], fx.aliases = [0]} : (!k) -> !k
  %scores = "aten.bmm.default"(%q, %all) : (!q, !all) -> !scores
  return %scores : !scores
}
