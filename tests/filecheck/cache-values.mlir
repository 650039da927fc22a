// RUN: fxmlir-opt %s --split-input-file --cache-values | FileCheck %s

// CHECK-LABEL: @a_softmax_caches_its_exponentials
// CHECK: math.exp %{{.*}} {kernel.cached_by = 1 : i64}
func.func @a_softmax_caches_its_exponentials(%x: tensor<16384xf32>, %y: tensor<16384xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "4096*i0 + r0"} : (tensor<16384xf32>) -> f32
    %m = "kernel.reduce"(%a) {axes = ["r0"], kind = "max"} : (f32) -> f32
    %d = arith.subf %a, %m : f32
    %e = math.exp %d : f32
    %s = "kernel.reduce"(%e) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    %p = arith.divf %e, %s : f32
    "kernel.store"(%y, %p) {at = "4096*i0 + r0"} : (tensor<16384xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 4096], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @unless_its_row_is_too_long
// CHECK-NOT: cached_by
// CHECK: return
func.func @unless_its_row_is_too_long(%x: tensor<80000xf32>, %y: tensor<80000xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "20000*i0 + r0"} : (tensor<80000xf32>) -> f32
    %m = "kernel.reduce"(%a) {axes = ["r0"], kind = "max"} : (f32) -> f32
    %d = arith.subf %a, %m : f32
    %e = math.exp %d : f32
    %s = "kernel.reduce"(%e) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    %p = arith.divf %e, %s : f32
    "kernel.store"(%y, %p) {at = "20000*i0 + r0"} : (tensor<80000xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 20000], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @a_costly_value_of_a_channel_is_hoisted
// CHECK: math.exp %{{.*}} {kernel.hoisted = true}
func.func @a_costly_value_of_a_channel_is_hoisted(%x: tensor<64xf32>, %w: tensor<6400xf32>, %y: tensor<6400xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "i1"} : (tensor<64xf32>) -> f32
    %e = math.exp %a : f32
    %b = "kernel.load"(%w) {at = "64*i0 + i1"} : (tensor<6400xf32>) -> f32
    %p = arith.mulf %e, %b : f32
    "kernel.store"(%y, %p) {at = "64*i0 + i1"} : (tensor<6400xf32>, f32) -> ()
  }) {axes = ["i0", "i1"], extents = [100, 64], parallel = 2, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @the_loops_of_a_group_share_a_value
// CHECK: math.exp {{.*}} {kernel.cached_by = 1 : i64}
func.func @the_loops_of_a_group_share_a_value(%x: tensor<16384xf32>, %y: tensor<16384xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "4096*i0 + 128*r0 + r1"} : (tensor<16384xf32>) -> f32
    %e = math.exp %a : f32
    %s = "kernel.reduce"(%e) {axes = ["r1"], kind = "sum", within = ["r0"]} : (f32) -> f32
    %b = arith.divf %e, %s : f32
    "kernel.store"(%y, %b) {at = "4096*i0 + 128*r0 + r1"} : (tensor<16384xf32>, f32) -> ()
  }) {axes = ["i0", "r0", "r1"], extents = [4, 32, 128], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}
