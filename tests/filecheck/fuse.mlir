// RUN: fxmlir-opt %s --split-input-file --effects --decompose --canonicalize --cse --fuse | FileCheck %s

!t = tensor<4x4xf32>

// CHECK-LABEL: @no_cycle_through_a_native_op
// CHECK-NEXT: %[[A:.+]] = "graph.call"({{.*}}) {callee = @[[FIRST:kernel_[0-9a-f]+]]
// CHECK-NEXT: %[[P:.+]] = "aten.mm.default"(%[[A]]
// CHECK-NEXT: "graph.call"(%[[P]], %[[A]]) {callee = {{.*}}, fx.boundary = ["a native op runs after its producer"]
// CHECK: func.func @[[FIRST]]
// CHECK-NEXT: "fx.read"
// CHECK-NEXT: "fx.tanh"
// CHECK-NEXT: "fx.materialize"
func.func @no_cycle_through_a_native_op(%x: !t) -> !t {
  %a = "aten.tanh.default"(%x) : (!t) -> !t
  %p = "aten.mm.default"(%a, %x) : (!t, !t) -> !t
  %y = "aten.mul.Tensor"(%p, %a) : (!t, !t) -> !t
  return %y : !t
}

// -----

!t = tensor<4x4xf32>

// CHECK-LABEL: @read_stays_before_the_write
// CHECK-NEXT: "graph.call"
// CHECK-NEXT: "aten.uniform_.default"
// CHECK-NEXT: "fx.after"
// CHECK-NEXT: "graph.call"
func.func @read_stays_before_the_write(%x: !t) -> !t {
  %old = "aten.neg.default"(%x) : (!t) -> !t
  %w = "aten.uniform_.default"(%x) {fx.effect = "random", fx.writes = [0], fx.aliases = [0]} : (!t) -> !t
  %y = "aten.mul.Tensor"(%old, %x) : (!t, !t) -> !t
  return %y : !t
}

// -----

!t = tensor<4x4xf32>

// CHECK-LABEL: @equal_groups_share_a_function
// CHECK-NEXT: callee = @[[KERNEL:kernel_[0-9a-f]+]]
// CHECK-NEXT: "aten.mm.default"
// CHECK-NEXT: callee = @[[KERNEL]]
// CHECK: func.func @[[KERNEL]]
// CHECK-NOT: func.func
func.func @equal_groups_share_a_function(%x: !t) -> !t {
  %a = "aten.softmax.int"(%x) {dim = 1} : (!t) -> !t
  %p = "aten.mm.default"(%a, %x) : (!t, !t) -> !t
  %b = "aten.softmax.int"(%p) {dim = 1} : (!t) -> !t
  return %b : !t
}

// -----

!x = tensor<?x?xf32, {sizes = ["s77", "s21"]}>
!y = tensor<?x?xf32, {sizes = ["s6", "u0"]}>
!square = tensor<?x?xf32, {sizes = ["s6", "s6"]}>

// CHECK-LABEL: func.func @other_symbols_share_a_function
// CHECK: callee = @[[KERNEL:kernel_[0-9a-f]+]]{{.*}} symbols = {s0 = "s77", s1 = "s21"}}
// CHECK: callee = @[[KERNEL]]{{.*}} symbols = {s0 = "s6", s1 = "u0"}}
// CHECK: callee = @[[SQUARE:kernel_[0-9a-f]+]]{{.*}} symbols = {s0 = "s6"}}
// CHECK: func.func @[[KERNEL]]({{.*}}sizes = ["s0", "s1"]
// CHECK: func.func @[[SQUARE]]({{.*}}sizes = ["s0", "s0"]
func.func @other_symbols_share_a_function(%x: !x, %y: !y, %z: !square) -> (!x, !y, !square) {
  %vx = "fx.read"(%x) : (!x) -> !x
  %ex = "fx.exp"(%vx) : (!x) -> !x
  %a = "fx.materialize"(%ex) : (!x) -> !x
  %0 = "aten.msort.default"(%a) {fx.effect = "ordered"} : (!x) -> !x
  %vy = "fx.read"(%y) : (!y) -> !y
  %ey = "fx.exp"(%vy) : (!y) -> !y
  %b = "fx.materialize"(%ey) : (!y) -> !y
  %1 = "aten.msort.default"(%b) {fx.effect = "ordered"} : (!y) -> !y
  %vz = "fx.read"(%z) : (!square) -> !square
  %ez = "fx.exp"(%vz) : (!square) -> !square
  %c = "fx.materialize"(%ez) : (!square) -> !square
  return %a, %b, %c : !x, !y, !square
}

// -----

// The symbols stand in one sum, in either alphabetical order, and no tensor has them as sizes.
!a = tensor<?xi64, {sizes = ["m + 2*n"]}>
!b = tensor<?xi64, {sizes = ["2*j + k"]}>

// CHECK-LABEL: @symbols_within_one_size
// CHECK: callee = @[[KERNEL:kernel_[0-9a-f]+]]{{.*}} symbols = {s0 = "m", s1 = "n"}}
// CHECK: callee = @[[KERNEL]]{{.*}} symbols = {s0 = "k", s1 = "j"}}
// CHECK: func.func @[[KERNEL]](%{{.*}}: !fx.int<"s0">, %{{.*}}: !fx.int<"s1">)
// CHECK-NEXT: "fx.iota"() {value = "d0 + s1"}
func.func @symbols_within_one_size() -> (!a, !b) {
  %i = "fx.iota"() {value = "d0 + n"} : () -> !a
  %a = "fx.materialize"(%i) : (!a) -> !a
  %0 = "aten.msort.default"(%a) {fx.effect = "ordered"} : (!a) -> !a
  %j = "fx.iota"() {value = "d0 + j"} : () -> !b
  %b = "fx.materialize"(%j) : (!b) -> !b
  return %a, %b : !a, !b
}

// -----

!x = tensor<?xf32, {sizes = ["m"]}>
!y = tensor<?xf32, {sizes = ["n"]}>

// CHECK-LABEL: @other_ranges_share_nothing
// CHECK: func.func @kernel_{{.*}}symbols = {s0 = {max = 64 : i64, min = 0 : i64}}
// CHECK: func.func @kernel_{{.*}}symbols = {s0 = {min = 2 : i64}}
module attributes {fx.symbols = {m = {min = 0, max = 64, example = 8}, n = {min = 2, example = 8}}} {
  func.func @other_ranges_share_nothing(%x: !x, %y: !y) -> (!x, !y) {
    %vx = "fx.read"(%x) : (!x) -> !x
    %a = "fx.materialize"(%vx) : (!x) -> !x
    %0 = "aten.msort.default"(%a) {fx.effect = "ordered"} : (!x) -> !x
    %vy = "fx.read"(%y) : (!y) -> !y
    %b = "fx.materialize"(%vy) : (!y) -> !y
    return %a, %b : !x, !y
  }
}
