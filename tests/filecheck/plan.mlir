// RUN: fxmlir-opt %s --split-input-file --effects --plan | FileCheck %s

!x = tensor<2x5x8xf32>
!w = tensor<6x8xf32>
!y = tensor<2x5x6xf32>
!split = tensor<2x5x2x3xf32>
!heads = tensor<2x2x5x3xf32, {strides = [30, 3, 6, 1]}>
!out = tensor<2x2x5x3xf32>

// CHECK-LABEL: @product_views_and_a_native_op_are_one_run_plan
// CHECK-SAME: (%[[X:[^:]+]]: {{[^%]+}}%[[W:[^:]+]]:
// CHECK-SAME: plan.of = @product_views_and_a_native_op_are_one_run
// CHECK-NEXT: %[[RESULT:.+]] = "plan.run"(%[[X]], %[[W]])
// CHECK-NEXT: %[[P:.+]] = "plan.product"(%[[X]], %[[W]]) {{.*}}plan.callee = "aten.linear.default"
// CHECK-NEXT: "plan.free"(%[[X]], %[[W]])
// CHECK-NEXT: %[[SPLIT:.+]] = "plan.view"(%[[P]]) {{.*}} -> tensor<2x5x2x3xf32>
// CHECK-NEXT: "plan.free"(%[[P]])
// CHECK-NEXT: %[[HEADS:.+]] = "plan.view"(%[[SPLIT]]) {{.*}} -> tensor<2x2x5x3xf32, {strides = [30, 3, 6, 1]}>
// CHECK-NEXT: "plan.free"(%[[SPLIT]])
// CHECK-NEXT: %[[SUM:.+]] = "plan.dispatch"(%[[HEADS]]) {{.*}}plan.callee = "aten.cumsum.default"
// CHECK-NEXT: "plan.free"(%[[HEADS]])
// CHECK-NEXT: "plan.yield"(%[[SUM]])
// CHECK: return %[[RESULT]]
func.func @product_views_and_a_native_op_are_one_run(%x: !x, %w: !w) -> !out {
  %y = "aten.linear.default"(%x, %w) : (!x, !w) -> !y
  %split = "aten.view.default"(%y) {fx.aliases = [0], size = [2, -1, 2, 3]} : (!y) -> !split
  %heads = "aten.transpose.int"(%split) {dim0 = 1, dim1 = 2, fx.aliases = [0]} : (!split) -> !heads
  %sum = "aten.cumsum.default"(%heads) {dim = 0} : (!heads) -> !out
  return %sum : !out
}

// -----

!x = tensor<2x5x8xf32, {strides = [8, 16, 1]}>

// CHECK-LABEL: @linear_of_other_strides_is_dispatched_plan
// CHECK-NEXT: "plan.run"
// CHECK-NEXT: "plan.dispatch"{{.*}}plan.callee = "aten.linear.default"
func.func @linear_of_other_strides_is_dispatched(%x: !x, %w: tensor<6x8xf32>) -> tensor<2x5x6xf32> {
  %y = "aten.linear.default"(%x, %w) : (!x, tensor<6x8xf32>) -> tensor<2x5x6xf32>
  return %y : tensor<2x5x6xf32>
}

// -----

!x = tensor<4x8xf32>
!stale = tensor<3xf32>

// CHECK-LABEL: @view_has_its_offset_and_layout_from_its_arguments_plan
// CHECK: "plan.view"{{.*}} plan.offset = 24 : i64} : (tensor<4x8xf32>) -> tensor<8xf32>
// CHECK: "plan.view"{{.*}} plan.offset = 2 : i64{{.*}} -> tensor<3xf32, {strides = [2]}>
func.func @view_has_its_offset_and_layout_from_its_arguments(%x: !x) -> !stale {
  %row = "aten.select.int"(%x) {dim = 0, index = -1, fx.aliases = [0]} : (!x) -> !stale
  %some = "aten.slice.Tensor"(%row) {dim = 0, start = 2, step = 2, fx.aliases = [0]} : (!stale) -> !stale
  %sum = "aten.cumsum.default"(%some) {dim = 0} : (!stale) -> !stale
  return %sum : !stale
}

// CHECK-LABEL: @view_as_another_dtype_is_dispatched_plan
// CHECK-NEXT: "plan.run"
// CHECK-NEXT: "plan.dispatch"{{.*}}plan.callee = "aten.view.dtype"
func.func @view_as_another_dtype_is_dispatched(%x: !x) -> tensor<4x4xi64> {
  %wide = "aten.view.dtype"(%x) {dtype = i64, fx.aliases = [0]} : (!x) -> tensor<4x4xi64>
  %sum = "aten.cumsum.default"(%wide) {dim = 0} : (tensor<4x4xi64>) -> tensor<4x4xi64>
  return %sum : tensor<4x4xi64>
}

// -----

!x = tensor<4x8xf32>
!t = tensor<8x4xf32, {strides = [1, 8]}>
!flat = tensor<32xf32>

// CHECK-LABEL: @returned_view_is_dispatched_plan
// CHECK-NEXT: "plan.run"
// CHECK-NEXT: "plan.dispatch"{{.*}}plan.callee = "aten.t.default"
func.func @returned_view_is_dispatched(%x: !x) -> !t {
  %t = "aten.t.default"(%x) {fx.aliases = [0]} : (!x) -> !t
  return %t : !t
}

// CHECK-LABEL: @written_view_is_dispatched_plan
// CHECK-NEXT: "plan.run"
// CHECK-NEXT: "plan.dispatch"{{.*}}plan.callee = "aten.t.default"
// CHECK-NOT: "fx.after"
// CHECK: return
func.func @written_view_is_dispatched(%x: !x) -> !x {
  %t = "aten.t.default"(%x) {fx.aliases = [0]} : (!x) -> !t
  %sum = "aten.cumsum_.default"(%t) {dim = 0, fx.aliases = [0], fx.writes = [0]} : (!t) -> !t
  return %x : !x
}

// CHECK-LABEL: @reshape_that_copies_is_dispatched_plan
// CHECK: %[[T:.+]] = "plan.view"
// CHECK: "plan.dispatch"(%[[T]]) {{.*}}plan.callee = "aten.reshape.default"
func.func @reshape_that_copies_is_dispatched(%x: !x) -> !flat {
  %t = "aten.t.default"(%x) {fx.aliases = [0]} : (!x) -> !t
  %flat = "aten.reshape.default"(%t) {shape = [32]} : (!t) -> !flat
  %sum = "aten.cumsum.default"(%flat) {dim = 0} : (!flat) -> !flat
  return %sum : !flat
}

// -----

!table = tensor<4x512xf32>
!some = tensor<4x?xf32, {sizes = ["n"], strides = [512, 1]}>
!out = tensor<4x?xf32, {sizes = ["n"]}>

// CHECK-LABEL: @symbolic_slice_must_fit_plan
// CHECK: "plan.run"
// CHECK-NEXT: "plan.view"{{.*}} -> tensor<4x?xf32, {sizes = ["n"], strides = [512, 1]}>
// CHECK: }) {requires = ["n - 1", "-n + 512"]}
module attributes {fx.symbols = {n = {example = 8, min = 0}}} {
  func.func @symbolic_slice_must_fit(%table: !table, %n: !fx.int<"n">) -> !out {
    %some = "aten.slice.Tensor"(%table, %n) {dim = 1, end = 1 : index, fx.aliases = [0]} : (!table, !fx.int<"n">) -> !some
    %sum = "aten.cumsum.default"(%some) {dim = 0} : (!some) -> !out
    return %sum : !out
  }
}

// -----

!x = tensor<4xf32>
!pair = tuple<!x, !x>

// CHECK-LABEL: @python_is_a_host_step_between_runs_plan
// CHECK-NEXT: %[[SECOND:.+]] = "plan.run"
// CHECK-NEXT: %[[BOTH:.+]]:2 = "plan.launch"(%{{.*}}) {plan.callee = "kernel_0123", plan.items
// CHECK-NEXT: "plan.free"(%{{.*}}, %[[BOTH]]#0)
// CHECK-NEXT: "plan.yield"(%[[BOTH]]#1)
// CHECK: %[[Y:.+]] = "plan.host"(%[[SECOND]]) {{.*}} plan.reason = "it calls a module"
// CHECK: %[[Z:.+]] = "plan.host"(%[[Y]]) {{.*}} plan.reason = "torch's C interface cannot pass 'other', which is a Scalar"
// CHECK: "plan.run"(%[[Z]])
func.func @python_is_a_host_step_between_runs(%x: !x) -> !x {
  %both = "custom.fxmlir.kernel_0123.default"(%x) : (!x) -> !pair
  %second = "py.getitem"(%both) {arg1 = 1, fx.aliases = [0]} : (!pair) -> !x
  %y = "py.call_module"(%second) {fx.effect = "ordered", py.target = "head"} : (!x) -> !x
  %z = "aten.fmod.Scalar"(%y) {other = 2} : (!x) -> !x
  %sum = "aten.cumsum.default"(%z) {dim = 0} : (!x) -> !x
  return %sum : !x
}
