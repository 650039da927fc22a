// RUN: fxmlir-opt %s --effects --call-libraries | FileCheck %s

!image = tensor<1x4x6x6xf32>
!filter = tensor<4x4x1x1xf32>

module attributes {fx.products = "fused"} {

// CHECK-LABEL: @only_the_edges_are_converted
// CHECK: aten.clone{{.*}}channels_last
// CHECK-NEXT: fxmlir_library.conv2d{{.*}}activation = "relu"
// CHECK-NEXT: fxmlir_library.conv2d{{.*}}activation = none
// CHECK-NEXT: aten.clone{{.*}}contiguous_format
// CHECK-NEXT: return
func.func @only_the_edges_are_converted(%x: !image, %w: !filter) -> !image {
  %a = "aten.conv2d.default"(%x, %w) {fx.node = "a"} : (!image, !filter) -> !image
  %b = "aten.relu.default"(%a) {fx.node = "b"} : (!image) -> !image
  %c = "aten.conv2d.default"(%b, %w) {fx.node = "c"} : (!image, !filter) -> !image
  return %c : !image
}

// CHECK-LABEL: @many_rows_go_to_a_library
// CHECK-NEXT: fxmlir_library.linear
func.func @many_rows_go_to_a_library(%x: tensor<64x8xf32>, %w: tensor<8x8xf32>) -> tensor<64x8xf32> {
  %y = "aten.linear.default"(%x, %w) {fx.node = "y"} : (tensor<64x8xf32>, tensor<8x8xf32>) -> tensor<64x8xf32>
  return %y : tensor<64x8xf32>
}

// CHECK-LABEL: @few_rows_are_left_for_a_kernel
// CHECK-NEXT: aten.linear
func.func @few_rows_are_left_for_a_kernel(%x: tensor<2x8xf32>, %w: tensor<8x8xf32>) -> tensor<2x8xf32> {
  %y = "aten.linear.default"(%x, %w) {fx.node = "y"} : (tensor<2x8xf32>, tensor<8x8xf32>) -> tensor<2x8xf32>
  return %y : tensor<2x8xf32>
}

}
