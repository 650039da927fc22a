// RUN: fxmlir-opt %s --effects --decompose --canonicalize --cse --fuse --schedule | FileCheck %s

!image = tensor<1x64x6x10xf32, {strides = [3840, 1, 640, 64]}>
!sliding = tensor<1x64x4x8xf32, {strides = [2048, 1, 512, 64]}>
!apart = tensor<1x64x3x5xf32, {strides = [960, 1, 320, 64]}>

// CHECK-LABEL: @overlapping_windows_are_computed_together
// CHECK: extents = [1, 512]{{.*}}lanes = {i2 = 16 : i64}
// CHECK: extents = [3, 5, 64]{{.*}}lanes = {i2 = 64 : i64}
func.func @overlapping_windows_are_computed_together(%x: !image) -> !sliding {
  %y = "aten.max_pool2d.default"(%x) {kernel_size = [3, 3], stride = [1, 1]} : (!image) -> !sliding
  return %y : !sliding
}

func.func @windows_that_share_nothing_are_not(%x: !image) -> !apart {
  %y = "aten.max_pool2d.default"(%x) {kernel_size = [2, 2]} : (!image) -> !apart
  return %y : !apart
}
