#include "nn/experts.h"

#include "base/integers.h"
#include "nn/functional.h"

namespace temper::nn {
namespace {

using ops::Layout;

const Lora* lora_of(const Linear& layer) {
  const std::optional<Lora>& lora = layer.projections.front().lora;
  return lora ? &*lora : nullptr;
}

// The routes of one pass.
class Routes {
 public:
  Routes(Tape& tape, const Experts& experts, const Tensor& logits)
      : tokens_(logits.rows),
        used_(experts.used),
        route_{experts.router.projections.front().columns.of(logits), experts.scales,
               tape.rows(DType::kI32, tokens_, used_), tape.rows(DType::kF32, tokens_, used_),
               experts.renormalize} {
    if (experts.router.projections.size() > 1)
      shared_logits_ = experts.router.projections.back().columns.of(logits);
    tape.run(route_);
  }

  void sort(Tape& tape) {
    Backend& backend = tape.backend();
    sort_ = {route_.choices, backend.scratch(DType::kI32, 1, route_.logits.cols + 1),
             backend.scratch(DType::kI32, 1, tape.layout().rows_for(tokens_) * used_)
                 .slice_cols(0, tokens_ * used_),
             tape.rows(DType::kI32, tokens_, used_)};
    tape.run(sort_);
  }

  const ops::Route& route() const { return route_; }
  const Tensor& shared_logits() const { return shared_logits_; }
  const Tensor& rows() const { return sort_.rows; }
  // For an input with a row for each route, and for one with a row for each token.
  ops::ExpertRows sorted() const { return {sort_.starts}; }
  ops::ExpertRows gathered() const { return {sort_.starts, sort_.tokens}; }

  Tensor activation(Tape& tape, int64_t width) const {
    return tape.rows(tape.backend().activation_type(), tokens_, width, used_);
  }

  void combine(Tape& tape, const Tensor& outputs, const MixtureInputs& inputs, const Tensor& out) const {
    tape.run(ops::CombineExperts{outputs, rows(), route_.weights, inputs.shared.value, shared_logits_,
                                 inputs.addend.value, out});
  }

 private:
  int64_t tokens_, used_;
  ops::Route route_;
  ops::SortRoutes sort_;
  Tensor shared_logits_;
};

// One of the two linear layers in one pass, as in nn/lora.h.
struct GroupedLinear {
  const Linear& layer;
  Tensor down;  // empty without LoRA

  void find_down(Tape& tape, const Routes& routes, const ops::ExpertRows& rows, const Tensor& x) {
    const Lora* lora = lora_of(layer);
    if (lora == nullptr) return;
    down = routes.activation(tape, lora->b.working.cols);
    tape.run(ops::ExpertMatmul{
        .rows = rows, .a = x, .b = layer.lora.a.working, .out = down, .scale = layer.lora.scale});
  }

  void find_output(Tape& tape, const ops::ExpertRows& rows, const Tensor& x, const Tensor& y) const {
    for (const Projection& part : layer.projections) {
      tape.run(ops::ExpertMatmul{.rows = rows,
                                 .a = x,
                                 .b = part.weight,
                                 .extra_a = down,
                                 .extra_b = down ? lora_of(layer)->b.working : Tensor(),
                                 .bias = layer.bias ? part.columns.of(layer.bias) : Tensor(),
                                 .out = part.columns.of(y),
                                 .extra_offset = down ? part.columns.first : 0});
    }
  }

  Tensor grad_down(Tape& tape, const Routes& routes, const ops::ExpertRows& rows, const Tensor& dy) const {
    if (!down) return {};
    Tensor grad = routes.activation(tape, down.cols);
    tape.run(ops::ExpertMatmul{.layout = Layout::kNN,
                               .rows = rows,
                               .a = dy,
                               .b = lora_of(layer)->b.working,
                               .out = grad,
                               .scale = layer.lora.scale});
    return grad;
  }

  Tensor input_gradient(Tape& tape, const Routes& routes, const ops::ExpertRows& rows, const Tensor& dy,
                        const Tensor& grad_down) const {
    Tensor dx = routes.activation(tape, layer.in());
    for (const Projection& part : layer.projections) {
      const bool with_lora = grad_down && part.columns.first == 0;
      tape.run(ops::ExpertMatmul{.layout = Layout::kNN,
                                 .rows = rows,
                                 .a = part.columns.of(dy),
                                 .b = part.weight,
                                 .extra_a = with_lora ? grad_down : Tensor(),
                                 .extra_b = with_lora ? layer.lora.a.working : Tensor(),
                                 .out = dx,
                                 .accumulate = part.columns.first > 0});
    }
    return dx;
  }

  void add_b_gradient(Tape& tape, const ops::ExpertRows& rows, const Tensor& dy) const {
    if (down) tape.run(ops::ExpertLoraGradient{rows, dy, down, lora_of(layer)->b.grad, /*of_b=*/true});
  }

  void add_a_gradient(Tape& tape, const ops::ExpertRows& rows, const Tensor& x,
                      const Tensor& grad_down) const {
    if (down) tape.run(ops::ExpertLoraGradient{rows, x, grad_down, layer.lora.a.grad});
  }
};

class Mixture {
 public:
  Mixture(Tape& tape, const Experts& experts, MixtureInputs inputs)
      : experts_(experts), inputs_(std::move(inputs)), routes_(tape, experts, inputs_.logits.value) {
    routes_.sort(tape);
  }

  Tensor forward(Tape& tape, Result result) {
    const Tensor& x = inputs_.x.value;
    first_.find_down(tape, routes_, routes_.gathered(), x);
    both_ = routes_.activation(tape, experts_.gate_up.out());
    first_.find_output(tape, routes_.gathered(), x, both_);
    // The result comes first, or what follows would leave a gap below it in every layer.
    Tensor y = result == Result::kWanted ? tape.activation(x.rows, experts_.down.out()) : Tensor();
    if (y || lora_of(experts_.down) != nullptr) {
      const auto [gate, up] = experts_.gate_up.halves();
      const Tensor hidden = routes_.activation(tape, gate.count);
      tape.run(ops::SwiGlu{
          .gate = gate.of(both_), .up = up.of(both_), .out = hidden, .activation = experts_.activation});
      second_.find_down(tape, routes_, routes_.sorted(), hidden);
      if (y) {
        const Tensor outputs = routes_.activation(tape, y.cols);
        second_.find_output(tape, routes_.sorted(), hidden, outputs);
        routes_.combine(tape, outputs, inputs_, y);
      }
    }
    inputs_.addend.value = {};
    if (!first_.down) inputs_.x.value = {};
    return y;
  }

  bool is_trained() const {
    return first_.down || second_.down || inputs_.x.gradient || inputs_.logits.gradient ||
           inputs_.shared.gradient || inputs_.addend.gradient;
  }

  void backward(Tape& tape, const Tensor& dy) const {
    tape.add_gradient(inputs_.addend.gradient, dy);
    back_through_router(tape, dy, back_through_second(tape, dy));

    const Tensor grad_down = first_.grad_down(tape, routes_, routes_.sorted(), both_);
    first_.add_b_gradient(tape, routes_.sorted(), both_);
    first_.add_a_gradient(tape, routes_.gathered(), inputs_.x.value, grad_down);
    if (!inputs_.x.gradient) return;
    const Tensor dx = tape.activation(dy.rows, experts_.gate_up.in());
    tape.run(ops::CombineExperts{
        .outputs = first_.input_gradient(tape, routes_, routes_.sorted(), both_, grad_down),
        .rows = routes_.rows(),
        .out = dx});
    tape.add_gradient(inputs_.x.gradient, dx);
  }

 private:
  // Turns `both_` into its gradient, and returns that of the routes' weights.
  Tensor back_through_second(Tape& tape, const Tensor& dy) const {
    Tensor grad_weights = tape.rows(DType::kF32, dy.rows, experts_.used);
    const Tensor grad_down = second_.grad_down(tape, routes_, routes_.gathered(), dy);
    const Tensor hidden = second_.input_gradient(tape, routes_, routes_.gathered(), dy, grad_down);
    tape.run(ops::ExpertSwiGluBackward{both_, hidden, second_.down, routes_.rows(), routes_.route().weights,
                                       grad_weights, experts_.activation});
    second_.add_b_gradient(tape, routes_.gathered(), dy);
    second_.add_a_gradient(tape, routes_.sorted(), hidden, grad_down);
    return grad_weights;
  }

  // The routes' weights also multiply the experts' biases.
  Tensor through_biases(Tape& tape, const Tensor& dy) const {
    const Tensor& biases = experts_.down.bias;
    if (!biases) return {};
    const Tensor rounded = tape.backend().scratch(dy.type, biases.rows, biases.cols);
    tape.run(ops::Copy{biases, rounded});
    Tensor products = tape.rows(DType::kF32, dy.rows, biases.rows);
    tape.run(ops::Matmul{.a = dy, .b = rounded, .out = products});
    return products;
  }

  void back_through_router(Tape& tape, const Tensor& dy, const Tensor& grad_weights) const {
    if (!inputs_.logits.gradient && !inputs_.shared.gradient) return;
    const auto& parts = experts_.router.projections;
    const Tensor grad_logits = tape.activation(dy.rows, experts_.router.out());
    tape.run(ops::RouteBackward{routes_.route(), grad_weights, through_biases(tape, dy),
                                parts.front().columns.of(grad_logits)});
    if (const Tensor& shared = inputs_.shared.value) {
      const Tensor grad_shared = tape.like(shared);
      tape.run(ops::SharedExpertBackward{shared, routes_.shared_logits(), dy, grad_shared,
                                         parts.back().columns.of(grad_logits)});
      tape.add_gradient(inputs_.shared.gradient, grad_shared);
    }
    tape.add_gradient(inputs_.logits.gradient, grad_logits);
  }

  Experts experts_;
  MixtureInputs inputs_;
  Routes routes_;
  GroupedLinear first_{experts_.gate_up}, second_{experts_.down};
  Tensor both_;  // gate_up's output
};

// `op` has the input, its norm and the gate.
Tensor project_routes(Tape& tape, const Routes& routes, const Linear& layer, ops::ExpertProject op) {
  op.choices = routes.route().choices;
  op.experts = layer.experts;
  if (const Lora* lora = lora_of(layer)) {
    // B's rows are padded with zeros, as the op wants them.
    const int64_t rank = lora->b.working.cols, padded = round_up(rank, kRowAlignment);
    const Tensor down = routes.activation(tape, padded);
    if (padded != rank) tape.run(ops::Clear{down});
    tape.run(ops::ExpertProject{.x = op.x,
                                .norm_weight = op.norm_weight,
                                .choices = op.choices,
                                .weights = {layer.lora.a.working},
                                .out = down.slice_cols(0, rank),
                                .experts = op.experts,
                                .epsilon = op.epsilon});
    op.lora_down = down;
    op.lora_b = lora->b.working;
    op.lora_b.cols = padded;
    op.lora_scale = layer.lora.scale;
  }
  for (size_t i = 0; i < layer.projections.size(); ++i) op.weights.at(i) = layer.projections[i].weight;
  op.bias = layer.bias;
  op.out = routes.activation(tape, layer.out() / (op.gate ? 2 : 1));
  tape.run(op);
  return op.out;
}

}  // namespace

Var mix_experts(Tape& tape, const Experts& experts, const MixtureInputs& inputs, Result result) {
  Mixture mixture(tape, experts, inputs);
  const Tensor y = mixture.forward(tape, result);
  return tape.result(y, mixture.is_trained(),
                     [mixture](Tape& t, const Gradient& of_y) { mixture.backward(t, take(of_y)); });
}

Tensor project_experts(Tape& tape, const Experts& experts, MixtureInputs inputs, const Tensor& norm_weight,
                       float epsilon) {
  const Tensor x = inputs.x.value;
  if (x.rows > tape.backend().max_projected_rows()) {
    if (norm_weight) inputs.x = add_rms_norm(tape, inputs.x, {}, norm_weight, epsilon).out;
    return mix_experts(tape, experts, inputs).value;
  }
  const Routes routes(tape, experts, inputs.logits.value);
  const Tensor hidden =
      project_routes(tape, routes, experts.gate_up,
                     {.x = x, .norm_weight = norm_weight, .epsilon = epsilon, .gate = experts.activation});
  const Tensor outputs = project_routes(tape, routes, experts.down, {.x = hidden});
  Tensor y = tape.activation(x.rows, outputs.cols);
  routes.combine(tape, outputs, inputs, y);
  return y;
}

}  // namespace temper::nn
