// RUN: fxmlir-opt %s --split-input-file --online-softmax | FileCheck %s

// CHECK-LABEL: @a_row_that_a_gpu_loops_over
// CHECK: %[[X:.+]] = "kernel.load"
// CHECK: "kernel.reduce"(%[[X]]) {axes = ["r0"], kind = "max"}
// CHECK: "kernel.reduce"(%[[X]]) {axes = ["r0"], kind = "sum_exp"}
// CHECK-NOT: kernel.reduce
// CHECK: return
func.func @a_row_that_a_gpu_loops_over(%x: tensor<4x?xf32, {sizes = ["n"]}>, %y: tensor<4x?xf32, {sizes = ["n"]}>) attributes {fx.kernel = {numerics = "eager", symbols = {n = {min = 0}}}, kernel.roles = ["in", "out"], kernel.target = "gpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "n*i0 + r0"} : (tensor<4x?xf32, {sizes = ["n"]}>) -> f32
    %m = "kernel.reduce"(%a) {axes = ["r0"], kind = "max"} : (f32) -> f32
    %d = arith.subf %a, %m : f32
    %e = math.exp %d : f32
    %s = "kernel.reduce"(%e) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    %p = arith.divf %e, %s : f32
    "kernel.store"(%y, %p) {at = "n*i0 + r0"} : (tensor<4x?xf32, {sizes = ["n"]}>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, "n"], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @not_one_that_it_holds_in_registers
// CHECK-NOT: sum_exp
// CHECK: kind = "sum"
func.func @not_one_that_it_holds_in_registers(%x: tensor<16384xf32>, %y: tensor<16384xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "gpu"} {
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

// CHECK-LABEL: @a_row_beyond_the_cache_of_a_cpu
// CHECK-SAME: kernel.tuned_for = ["n - 262145"]
// CHECK: kind = "sum_exp"
module attributes {fx.symbols = {n = {min = 0, example = 300000}}} {
  func.func @a_row_beyond_the_cache_of_a_cpu(%x: tensor<4x?xf32, {sizes = ["n"]}>, %y: tensor<4x?xf32, {sizes = ["n"]}>) attributes {fx.kernel = {numerics = "eager", symbols = {n = {min = 0}}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
    "kernel.nest"() ({
      %a = "kernel.load"(%x) {at = "n*i0 + r0"} : (tensor<4x?xf32, {sizes = ["n"]}>) -> f32
      %m = "kernel.reduce"(%a) {axes = ["r0"], kind = "max"} : (f32) -> f32
      %d = arith.subf %a, %m : f32
      %e = math.exp %d : f32
      %s = "kernel.reduce"(%e) {axes = ["r0"], kind = "sum"} : (f32) -> f32
      %p = arith.divf %e, %s : f32
      "kernel.store"(%y, %p) {at = "n*i0 + r0"} : (tensor<4x?xf32, {sizes = ["n"]}>, f32) -> ()
    }) {axes = ["i0", "r0"], extents = [4, "n"], parallel = 1, phase = 0, style = "rows"} : () -> ()
    return
  }
}

// -----

// CHECK-LABEL: @not_one_within_it
// CHECK-SAME: kernel.tuned_for = ["-n + 262144"]
// CHECK-NOT: sum_exp
// CHECK: kind = "sum"
module attributes {fx.symbols = {n = {min = 0, example = 5000}}} {
  func.func @not_one_within_it(%x: tensor<4x?xf32, {sizes = ["n"]}>, %y: tensor<4x?xf32, {sizes = ["n"]}>) attributes {fx.kernel = {numerics = "eager", symbols = {n = {min = 0}}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
    "kernel.nest"() ({
      %a = "kernel.load"(%x) {at = "n*i0 + r0"} : (tensor<4x?xf32, {sizes = ["n"]}>) -> f32
      %m = "kernel.reduce"(%a) {axes = ["r0"], kind = "max"} : (f32) -> f32
      %d = arith.subf %a, %m : f32
      %e = math.exp %d : f32
      %s = "kernel.reduce"(%e) {axes = ["r0"], kind = "sum"} : (f32) -> f32
      %p = arith.divf %e, %s : f32
      "kernel.store"(%y, %p) {at = "n*i0 + r0"} : (tensor<4x?xf32, {sizes = ["n"]}>, f32) -> ()
    }) {axes = ["i0", "r0"], extents = [4, "n"], parallel = 1, phase = 0, style = "rows"} : () -> ()
    return
  }
}
