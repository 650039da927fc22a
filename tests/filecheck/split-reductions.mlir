// RUN: fxmlir-opt %s --split-input-file --split-reductions | FileCheck %s

// What came after it moves back by a phase.
// CHECK-LABEL: @a_long_sum_takes_two_phases
// CHECK-SAME: kernel.roles = ["in", "out", "out", "scratch"]
// CHECK: axes = ["i0", "c", "r0"], by_row = [0, 1], extents = [4, 32, 2048], parallel = 2 : i64, phase = 0
// CHECK: axes = ["i0", "p"], by_row = [0, 1], extents = [4, 32], parallel = 1 : i64, phase = 1
// CHECK: axes = ["i0"], extents = [4], parallel = 1 : i64, phase = 2
func.func @a_long_sum_takes_two_phases(%x: tensor<262144xf32>, %y: tensor<4xf32>, %z: tensor<4xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "65536*i0 + r0"} : (tensor<262144xf32>) -> f32
    %s = "kernel.reduce"(%a) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    "kernel.store"(%y, %s) {at = "i0"} : (tensor<4xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 65536], parallel = 1, phase = 0, style = "rows"} : () -> ()
  "kernel.nest"() ({
    %a = "kernel.load"(%y) {at = "i0"} : (tensor<4xf32>) -> f32
    "kernel.store"(%z, %a) {at = "i0"} : (tensor<4xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [4], parallel = 1, style = "flat", phase = 1} : () -> ()
  return
}

// -----

// CHECK-LABEL: @a_softmax_takes_no_third_for_its_sum
// CHECK: kind = "max"
// CHECK: kind = "sum"
// CHECK: phase = 0
// CHECK: kind = "max"
// CHECK: kind = "sum"
// CHECK: arith.divf
// CHECK: phase = 1
// CHECK-NEXT: return
func.func @a_softmax_takes_no_third_for_its_sum(%x: tensor<262144xf32>, %y: tensor<262144xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "65536*i0 + r0"} : (tensor<262144xf32>) -> f32
    %m = "kernel.reduce"(%a) {axes = ["r0"], kind = "max"} : (f32) -> f32
    %d = arith.subf %a, %m : f32
    %e = math.exp %d : f32
    %s = "kernel.reduce"(%e) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    %p = arith.divf %e, %s : f32
    "kernel.store"(%y, %p) {at = "65536*i0 + r0"} : (tensor<262144xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 65536], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @a_shorter_sum_stays_whole
// CHECK-SAME: kernel.roles = ["in", "out"]
// CHECK: axes = ["i0", "r0"], extents = [4, 32768]
// CHECK-NEXT: return
func.func @a_shorter_sum_stays_whole(%x: tensor<131072xf32>, %y: tensor<4xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "32768*i0 + r0"} : (tensor<131072xf32>) -> f32
    %s = "kernel.reduce"(%a) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    "kernel.store"(%y, %s) {at = "i0"} : (tensor<4xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 32768], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @a_long_scan_on_a_gpu_takes_three_phases
// CHECK: "kernel.reduce"
// CHECK: axes = ["i0", "c", "r0"], extents = [4, 16, 4096], parallel = 2 : i64, phase = 0
// CHECK: "kernel.scan"{{.*}}axis = "p"
// CHECK: phase = 1
// CHECK: "kernel.load"{{.*}}when = ["c - 1"]
// CHECK: "kernel.scan"{{.*}}axis = "r0"
// CHECK: axes = ["i0", "c", "r0"], extents = [4, 16, 4096], parallel = 2 : i64, phase = 2
func.func @a_long_scan_on_a_gpu_takes_three_phases(%x: tensor<262144xi64>, %y: tensor<262144xi64>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "gpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "65536*i0 + r0"} : (tensor<262144xi64>) -> i64
    %s = "kernel.scan"(%a) {axis = "r0", kind = "sum"} : (i64) -> i64
    "kernel.store"(%y, %s) {at = "65536*i0 + r0"} : (tensor<262144xi64>, i64) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 65536], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @a_scan_on_a_cpu_stays_whole
// CHECK: axes = ["i0", "r0"], extents = [4, 65536]
func.func @a_scan_on_a_cpu_stays_whole(%x: tensor<262144xi64>, %y: tensor<262144xi64>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "65536*i0 + r0"} : (tensor<262144xi64>) -> i64
    %s = "kernel.scan"(%a) {axis = "r0", kind = "sum"} : (i64) -> i64
    "kernel.store"(%y, %s) {at = "65536*i0 + r0"} : (tensor<262144xi64>, i64) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 65536], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @a_row_beyond_the_cache_does_not_go_through_its_phases_alone
// CHECK-NOT: by_row
// CHECK: return
func.func @a_row_beyond_the_cache_does_not_go_through_its_phases_alone(%x: tensor<8388608xf32>, %y: tensor<4xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "2097152*i0 + r0"} : (tensor<8388608xf32>) -> f32
    %s = "kernel.reduce"(%a) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    "kernel.store"(%y, %s) {at = "i0"} : (tensor<4xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 2097152], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}
