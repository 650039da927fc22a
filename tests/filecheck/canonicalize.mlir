// RUN: fxmlir-opt %s --canonicalize | FileCheck %s

!f = tensor<8xf32>
!h = tensor<8xbf16>
!i = tensor<8xi64>

// CHECK-LABEL: @exact_identities
// CHECK-SAME: (%[[X:[^:]+]]: {{.*}}, %[[N:[^:]+]]:
// CHECK-NEXT: return %[[X]], %[[X]], %[[N]], %[[X]], %[[X]]
func.func @exact_identities(%x: !f, %n: !i) -> (!f, !f, !i, !f, !f) {
  %once = "fx.neg"(%x) : (!f) -> !f
  %twice = "fx.neg"(%once) : (!f) -> !f
  %one = "fx.constant"() {value = 1.0} : () -> !f
  %same = "fx.mul"(%one, %x) : (!f, !f) -> !f
  %zero = "fx.constant"() {value = 0} : () -> !i
  %sum = "fx.add"(%n, %zero) : (!i, !i) -> !i
  %square = "fx.reshape"(%x) : (!f) -> tensor<2x4xf32>
  %t = "fx.permute"(%square) {dims = [1, 0]} : (tensor<2x4xf32>) -> tensor<4x2xf32>
  %tt = "fx.permute"(%t) {dims = [1, 0]} : (tensor<4x2xf32>) -> tensor<2x4xf32>
  %flat = "fx.reshape"(%tt) : (tensor<2x4xf32>) -> !f
  %to = "aten.to.dtype"(%x) {dtype = f32, fx.aliases = [0]} : (!f) -> !f
  return %twice, %same, %sum, %flat, %to : !f, !f, !i, !f, !f
}

// CHECK-LABEL: @real_number_algebra_must_not_fire
// CHECK: "fx.add"
// CHECK: "fx.mul"
// CHECK: "fx.sub"
func.func @real_number_algebra_must_not_fire(%x: !f) -> (!f, !f, !f) {
  %zero = "fx.constant"() {value = 0.0} : () -> !f
  %a = "fx.add"(%x, %zero) : (!f, !f) -> !f
  %b = "fx.mul"(%x, %zero) : (!f, !f) -> !f
  %c = "fx.sub"(%x, %x) : (!f, !f) -> !f
  return %a, %b, %c : !f, !f, !f
}

// CHECK-LABEL: @only_a_power_of_two_has_an_exact_reciprocal
// CHECK: value = 1.250000e-01
// CHECK-NEXT: "fx.mul"
// CHECK: "fx.div"
func.func @only_a_power_of_two_has_an_exact_reciprocal(%x: !f) -> (!f, !f) {
  %eight = "fx.constant"() {value = 8.0} : () -> !f
  %a = "fx.div"(%x, %eight) : (!f, !f) -> !f
  %three = "fx.constant"() {value = 3.0} : () -> !f
  %b = "fx.div"(%x, %three) : (!f, !f) -> !f
  return %a, %b : !f, !f
}

// CHECK-LABEL: @rounding_that_changes_nothing_goes
// CHECK-NEXT: %[[WIDE:.+]] = "fx.cast"
// CHECK-NEXT: %[[SIZE:.+]] = "fx.abs"(%[[WIDE]])
// CHECK-NEXT: return %[[SIZE]]
func.func @rounding_that_changes_nothing_goes(%x: !h) -> !f {
  %wide = "fx.cast"(%x) : (!h) -> !f
  %size = "fx.abs"(%wide) : (!f) -> !f
  %narrow = "fx.cast"(%size) : (!f) -> !h
  %again = "fx.cast"(%narrow) : (!h) -> !f
  return %again : !f
}

// CHECK-LABEL: @real_rounding_must_not_go
// CHECK-COUNT-2: "fx.cast"
func.func @real_rounding_must_not_go(%x: !f) -> !f {
  %narrow = "fx.cast"(%x) : (!f) -> !h
  %again = "fx.cast"(%narrow) : (!h) -> !f
  return %again : !f
}

// CHECK-LABEL: @dead_code_goes_and_effects_stay
// CHECK-NEXT: aten.rand_like
// CHECK-NEXT: return
func.func @dead_code_goes_and_effects_stay(%x: !f) {
  %dead = "aten.cumsum.default"(%x) {dim = 0} : (!f) -> !f
  %drawn = "aten.rand_like.default"(%x) {fx.effect = "random"} : (!f) -> !f
  return
}

// CHECK-LABEL: @an_index_within_its_bounds_needs_no_check
// CHECK: %[[LOW:.+]] = "fx.and"
// CHECK-NEXT: return %[[LOW]]
func.func @an_index_within_its_bounds_needs_no_check(%x: !i) -> !i {
  %mask = "fx.constant"() {value = 15} : () -> !i
  %size = "fx.constant"() {value = 16} : () -> !i
  %low = "fx.and"(%x, %mask) : (!i, !i) -> !i
  %ok = "fx.lt"(%low, %size) : (!i, !i) -> tensor<8xi1>
  %index = "fx.check"(%low, %ok) {error = "index"} : (!i, tensor<8xi1>) -> !i
  return %index : !i
}

// CHECK-LABEL: @an_index_that_can_reach_the_size_must_keep_its_check
// CHECK: "fx.lt"
// CHECK: "fx.check"
func.func @an_index_that_can_reach_the_size_must_keep_its_check(%x: !i) -> !i {
  %size = "fx.constant"() {value = 15} : () -> !i
  %low = "fx.and"(%x, %size) : (!i, !i) -> !i
  %ok = "fx.lt"(%low, %size) : (!i, !i) -> tensor<8xi1>
  %index = "fx.check"(%low, %ok) {error = "index"} : (!i, tensor<8xi1>) -> !i
  return %index : !i
}

// CHECK-LABEL: @a_power_of_two_is_built_from_bits
// CHECK-NOT: "fx.exp2"
// CHECK: "fx.bitcast"
func.func @a_power_of_two_is_built_from_bits(%code: tensor<8xui8>) -> !f {
  %wide = "fx.cast"(%code) : (tensor<8xui8>) -> !i
  %bias = "fx.constant"() {value = 127} : () -> !i
  %n = "fx.sub"(%wide, %bias) : (!i, !i) -> !i
  %exponent = "fx.cast"(%n) : (!i) -> !f
  %power = "fx.exp2"(%exponent) : (!f) -> !f
  return %power : !f
}

// CHECK-LABEL: @a_power_that_may_be_smaller_must_stay
// CHECK: "fx.exp2"
func.func @a_power_that_may_be_smaller_must_stay(%n: tensor<8xi8>) -> !f {
  %exponent = "fx.cast"(%n) : (tensor<8xi8>) -> !f
  %power = "fx.exp2"(%exponent) : (!f) -> !f
  return %power : !f
}
