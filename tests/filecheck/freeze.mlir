// RUN: fxmlir-opt %s --effects --freeze | FileCheck %s

!x = tensor<2x8xf32>
!w = tensor<4x8xf32>
!y = tensor<2x4xf32>
!c = tensor<4xf32>

// CHECK-LABEL: @linears_of_one_input_are_merged
// CHECK: %[[BOTH:.+]] = "aten.cat.default"
// CHECK: "aten.linear.default"(%{{.+}}, %[[BOTH]]){{.*}} -> tensor<2x8xf32>
// CHECK-NOT: aten.linear
func.func @linears_of_one_input_are_merged(%x: !x) -> (!y, !y) {
  %a = "py.parameter"() {py.target = "a"} : () -> !w
  %b = "py.parameter"() {py.target = "b"} : () -> !w
  %q = "aten.linear.default"(%x, %a) {fx.node = "q"} : (!x, !w) -> !y
  %k = "aten.linear.default"(%x, %b) {fx.node = "k"} : (!x, !w) -> !y
  return %q, %k : !y, !y
}

// CHECK-LABEL: @depthwise_filters_get_channels_last
// CHECK: "aten.clone.default"{{.*}} -> tensor<1x3x3x8xf32>
// CHECK: %[[FILTERS:.+]] = "aten.permute.default"
// CHECK: "aten.conv2d.default"(%{{.+}}, %[[FILTERS]])
func.func @depthwise_filters_get_channels_last(%x: tensor<1x8x5x5xf32>) -> tensor<1x8x3x3xf32> {
  %w = "py.parameter"() {py.target = "w"} : () -> tensor<8x1x3x3xf32>
  %y = "aten.conv2d.default"(%x, %w) {groups = 8, fx.node = "y"}
      : (tensor<1x8x5x5xf32>, tensor<8x1x3x3xf32>) -> tensor<1x8x3x3xf32>
  return %y : tensor<1x8x3x3xf32>
}

// CHECK-LABEL: @other_filters_do_not
// CHECK-NOT: aten.clone
func.func @other_filters_do_not(%x: tensor<1x8x5x5xf32>) -> tensor<1x4x3x3xf32> {
  %w = "py.parameter"() {py.target = "w"} : () -> tensor<4x8x3x3xf32>
  %y = "aten.conv2d.default"(%x, %w) {fx.node = "y"}
      : (tensor<1x8x5x5xf32>, tensor<4x8x3x3xf32>) -> tensor<1x4x3x3xf32>
  return %y : tensor<1x4x3x3xf32>
}

// CHECK-LABEL: @an_input_is_no_weight
// CHECK-NOT: aten.cat
func.func @an_input_is_no_weight(%x: !x, %b: !w) -> (!y, !y) {
  %a = "py.parameter"() {py.target = "a"} : () -> !w
  %q = "aten.linear.default"(%x, %a) {fx.node = "q"} : (!x, !w) -> !y
  %k = "aten.linear.default"(%x, %b) {fx.node = "k"} : (!x, !w) -> !y
  return %q, %k : !y, !y
}

// CHECK-LABEL: @batch_norm_is_folded
// CHECK: aten.rsqrt
// CHECK: aten.linear
// CHECK-NEXT: return
func.func @batch_norm_is_folded(%x: !x) -> !y {
  %w = "py.parameter"() {py.target = "w"} : () -> !w
  %mean = "py.attribute"() {py.target = "mean"} : () -> !c
  %variance = "py.attribute"() {py.target = "variance"} : () -> !c
  %y = "aten.linear.default"(%x, %w) {fx.node = "y"} : (!x, !w) -> !y
  %z = "aten.batch_norm.default"(%y, %mean, %variance) {weight = none, bias = none,
      running_mean = 1 : index, running_var = 2 : index, training = false, momentum = 0.1,
      eps = 1.0e-5, cudnn_enabled = false, fx.node = "z"} : (!y, !c, !c) -> !y
  return %z : !y
}
