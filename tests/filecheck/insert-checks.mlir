// RUN: fxmlir-opt %s --insert-checks --insert-checks | FileCheck %s

!column = tensor<?x4xf32, {sizes = ["n"]}>
!wide = tensor<4x?xf32, {sizes = ["n"]}>
!found = tensor<?x2xi64, {sizes = ["u"]}>

module attributes {fx.symbols = {n = {min = 0, example = 5}, u = {min = 0}}} {
  // CHECK-LABEL: @a_size_of_an_input_is_checked_first
  // CHECK-NOT: fx.breaks_when
  // CHECK-NEXT: %[[N:.+]] = "fx.size"
  // CHECK-NEXT: fxmlir_checks.sizes.default"(%[[N]]) {{.*}}of_inputs = true
  // CHECK-NEXT: aten.squeeze
  func.func @a_size_of_an_input_is_checked_first(%x: !column) -> !column
      attributes {fx.breaks_when = [{node = "y", sizes = {n = 1}}]} {
    %y = "aten.squeeze.default"(%x) {fx.aliases = [0]} : (!column) -> !column
    return %y : !column
  }

  // CHECK-LABEL: @a_size_from_data_is_checked_once_it_is_known
  // CHECK-NEXT: aten.nonzero
  // CHECK-NEXT: %[[U:.+]] = "fx.size"
  // CHECK-NEXT: fxmlir_checks.sizes.default"(%[[U]]) {{.*}}of_inputs = false
  func.func @a_size_from_data_is_checked_once_it_is_known(%x: !column) -> !found
      attributes {fx.breaks_when = [{node = "y", sizes = {u = 1}}]} {
    %found = "aten.nonzero.default"(%x) : (!column) -> !found
    %y = "aten.squeeze.default"(%found) {fx.aliases = [0]} : (!found) -> !found
    return %y : !found
  }

  // CHECK-LABEL: @a_symbolic_stride_is_an_operand
  // CHECK-SAME: (%[[X:[^:]+]]:
  // CHECK-NEXT: %[[N:.+]] = "fx.size"
  // CHECK-NEXT: fxmlir_checks.strides.default"(%[[X]], %[[N]])
  func.func @a_symbolic_stride_is_an_operand(%x: !wide)
      attributes {fx.breaks_when = [{node = "y", other_strides = true}]} {
    return
  }

  // CHECK-LABEL: @a_written_buffer_is_looked_up_before_its_check
  // CHECK-SAME: (%[[X:[^:]+]]:
  // CHECK-NEXT: %[[TOTAL:.+]] = "py.attribute"
  // CHECK-NEXT: fxmlir_checks.apart.default"(%[[TOTAL]], %[[X]])
  // CHECK-NEXT: aten.exp
  func.func @a_written_buffer_is_looked_up_before_its_check(%x: tensor<4xf32>) -> tensor<4xf32>
      attributes {fx.breaks_when = [{node = "y", written = ["total"]}]} {
    %y = "aten.exp.default"(%x) : (tensor<4xf32>) -> tensor<4xf32>
    %total = "py.attribute"() {fx.node = "total", py.target = "total"} : () -> tensor<4xf32>
    return %y : tensor<4xf32>
  }

  // CHECK-LABEL: @a_graph_that_assumes_nothing_gets_no_check
  // CHECK-NEXT: return
  func.func @a_graph_that_assumes_nothing_gets_no_check(%x: !column) -> !column {
    return %x : !column
  }
}
