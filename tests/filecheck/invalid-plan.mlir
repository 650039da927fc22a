// RUN: fxmlir-opt %s --split-input-file --verify-diagnostics

func.func @callee_name(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{needs a name for 'plan.callee'}}
  "plan.launch"(%x) {plan.callee = 3} : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @launch_reason(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{needs a 'plan.reason' outside of a run}}
  "plan.launch"(%x) {plan.callee = "kernel_0"} : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @library_of_python(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  "plan.run"(%x) ({
    // expected-error @+1 {{cannot dispatch 'py.getitem'}}
    %v = "plan.dispatch"(%x) {plan.callee = "py.getitem"} : (tensor<4xf32>) -> tensor<4xf32>
    "plan.yield"() : () -> ()
  }) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @product_of_another_op(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  "plan.run"(%x) ({
    // expected-error @+1 {{cannot compute 'aten.sin.default'}}
    %v = "plan.product"(%x) {plan.callee = "aten.sin.default"} : (tensor<4xf32>) -> tensor<4xf32>
    "plan.yield"() : () -> ()
  }) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @host_reason(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{needs a 'plan.reason'}}
  %y = "plan.host"(%x) {plan.callee = "py.getitem"} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @host_in_a_run(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  "plan.run"(%x) ({
    // expected-error @+1 {{cannot be in a 'plan.run'}}
    %v = "plan.host"(%x) {plan.callee = "py.getitem", plan.reason = "none"} : (tensor<4xf32>) -> tensor<4xf32>
    "plan.yield"() : () -> ()
  }) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @view_without_a_run(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{must be in a 'plan.run'}}
  %v = "plan.view"(%x) {plan.offset = 0} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @view_of_no_tensor(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  "plan.run"(%x) ({
    // expected-error @+1 {{needs a tensor, and yields one}}
    %v = "plan.view"(%x) {plan.offset = 0} : (tensor<4xf32>) -> !fx.object
    "plan.yield"() : () -> ()
  }) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @view_width(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  "plan.run"(%x) ({
    // expected-error @+1 {{cannot view float32 as int64}}
    %v = "plan.view"(%x) {plan.offset = 0} : (tensor<4xf32>) -> tensor<2xi64>
    "plan.yield"() : () -> ()
  }) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @view_past_the_end(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  "plan.run"(%x) ({
    // expected-error @+1 {{reaches outside its float32[4]}}
    %v = "plan.view"(%x) {plan.offset = 3} : (tensor<4xf32>) -> tensor<2xf32>
    "plan.yield"() : () -> ()
  }) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @view_before_the_start(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  "plan.run"(%x) ({
    // expected-error @+1 {{reaches outside its float32[4]}}
    %v = "plan.view"(%x) {plan.offset = -1} : (tensor<4xf32>) -> tensor<2xf32>
    "plan.yield"() : () -> ()
  }) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @run_of_an_object(%o: !fx.object) attributes {plan.of = @graph} {
  // expected-error @+1 {{can check only tensors and integers}}
  "plan.run"(%o) ({
    "plan.yield"() : () -> ()
  }) : (!fx.object) -> ()
  return
}

// -----

func.func @run_without_a_block(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{needs one block}}
  "plan.run"(%x) ({
  }) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @run_without_a_yield(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{needs a region that ends in a yield}}
  "plan.run"(%x) ({
    %v = "plan.view"(%x) {plan.offset = 0} : (tensor<4xf32>) -> tensor<4xf32>
  }) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @run_operands(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{must have as operands all that it uses}}
  "plan.run"() ({
    %v = "plan.view"(%x) {plan.offset = 0} : (tensor<4xf32>) -> tensor<4xf32>
    "plan.yield"() : () -> ()
  }) : () -> ()
  return
}

// -----

func.func @run_type(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{must have the types that it yields}}
  %y = "plan.run"(%x) ({
    "plan.yield"(%x) : (tensor<4xf32>) -> ()
  }) : (tensor<4xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @run_symbol(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{has no operand that gives the size n}}
  "plan.run"(%x) ({
    "plan.yield"() : () -> ()
  }) {requires = ["n - 1"]} : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @slot_too_small(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{has no slot 0 with room for a result}}
  "plan.run"(%x) ({
    %a = "plan.launch"(%x) {plan.callee = "kernel_0", plan.slots = [0]} : (tensor<4xf32>) -> tensor<4xf32>
    "plan.yield"() : () -> ()
  }) {plan.slots = [[8]]} : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @slot_of_a_result(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{yields a value from its arena}}
  %y = "plan.run"(%x) ({
    %a = "plan.launch"(%x) {plan.callee = "kernel_0", plan.slots = [0]} : (tensor<4xf32>) -> tensor<4xf32>
    "plan.yield"(%a) : (tensor<4xf32>) -> ()
  }) {plan.slots = [[16]]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @slot_in_use(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{reuses slot 0 while its value is needed}}
  "plan.run"(%x) ({
    %a = "plan.launch"(%x) {plan.callee = "kernel_0", plan.slots = [0]} : (tensor<4xf32>) -> tensor<4xf32>
    %b = "plan.launch"(%a) {plan.callee = "kernel_0", plan.slots = [0]} : (tensor<4xf32>) -> tensor<4xf32>
    "plan.yield"() : () -> ()
  }) {plan.slots = [[16]]} : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @overwrites_no_operand(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  "plan.run"(%x) ({
    // expected-error @+1 {{needs pairs of a result and an operand for 'plan.overwrites'}}
    %a = "plan.launch"(%x) {plan.callee = "kernel_0", plan.overwrites = [[0, 1]]} : (tensor<4xf32>) -> tensor<4xf32>
    "plan.yield"() : () -> ()
  }) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @yield_without_a_run(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{must be in a 'plan.run'}}
  "plan.yield"(%x) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @use_after_free(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{frees a value that 'plan.run' uses later}}
  "plan.free"(%x) : (tensor<4xf32>) -> ()
  "plan.run"(%x) ({
    "plan.yield"() : () -> ()
  }) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @unknown_step(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{'plan.copy' op cannot be in a plan}}
  "plan.copy"(%x) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @number_of_results(%x: tensor<4xf32>) attributes {plan.of = @graph} {
  // expected-error @+1 {{needs 0 as its number of results}}
  %y = "plan.free"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}
