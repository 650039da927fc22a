// RUN: fxmlir-opt %s --effects | FileCheck %s

!t = tensor<8xf32>

// CHECK-LABEL: @read_after_write_gets_a_new_version
// CHECK-SAME: (%[[X:[^:]+]]:
// CHECK-NEXT: "aten.exp.default"(%[[X]])
// CHECK-NEXT: %[[W:.+]] = "aten.neg_.default"(%[[X]])
// CHECK-NOT: fx.private
// CHECK-NEXT: %[[AFTER:.+]] = "fx.after"(%[[X]], %[[W]])
// CHECK-NEXT: "aten.exp.default"(%[[AFTER]])
func.func @read_after_write_gets_a_new_version(%x: !t) -> (!t, !t) {
  %before = "aten.exp.default"(%x) : (!t) -> !t
  %w = "aten.neg_.default"(%x) {fx.writes = [0], fx.aliases = [0]} : (!t) -> !t
  %after = "aten.exp.default"(%x) : (!t) -> !t
  return %before, %after : !t, !t
}

// CHECK-LABEL: @write_to_an_intermediate_is_private
// CHECK: %[[W:.+]] = "aten.neg_.default"{{.*}}fx.private
// CHECK-NEXT: "aten.sin.default"(%[[W]]) {fx.identity}
func.func @write_to_an_intermediate_is_private(%x: !t) -> !t {
  %y = "aten.exp.default"(%x) : (!t) -> !t
  %w = "aten.neg_.default"(%y) {fx.writes = [0], fx.aliases = [0]} : (!t) -> !t
  %z = "aten.sin.default"(%y) : (!t) -> !t
  return %z : !t
}

// CHECK-LABEL: @live_view_keeps_a_write_in_memory
// CHECK-NOT: fx.private
// CHECK: "fx.after"
func.func @live_view_keeps_a_write_in_memory(%x: !t) -> !t {
  %y = "aten.exp.default"(%x) : (!t) -> !t
  %view = "aten.alias.default"(%y) {fx.aliases = [0]} : (!t) -> !t
  %w = "aten.neg_.default"(%y) {fx.writes = [0], fx.aliases = [0]} : (!t) -> !t
  %z = "aten.sin.default"(%view) : (!t) -> !t
  return %z : !t
}

// CHECK-LABEL: @only_proved_asserts_go
// CHECK-NEXT: dtype = bf16
// CHECK-NEXT: return
func.func @only_proved_asserts_go(%x: !t) {
  %0 = "aten._assert_tensor_metadata.default"(%x) {dtype = f32, fx.effect = "ordered"} : (!t) -> !fx.object
  %1 = "aten._assert_tensor_metadata.default"(%x) {dtype = bf16, fx.effect = "ordered"} : (!t) -> !fx.object
  return
}
