#include <pybind11/numpy.h>
#include <torch/extension.h>

#include <iomanip>
#include <queue>
#include <unordered_map>

using namespace torch::indexing;
using namespace pybind11::literals;
using torch::Tensor;

std::vector<Tensor> operators(Tensor x) {
  auto [top, where] = x.max(1);
  Tensor y = torch::zeros({3, 4}, x.options()), product = torch::empty({0}, x.options());
  y.index_put_({Slice(1, None), Ellipsis}, x.index({Slice(None, 2)}));
  y[0][1] = 5;
  y.addmm_(x, torch::eye(4, x.options()), 2, 3).unsqueeze_(0);
  torch::mm_out(product, x, x.t());
  return {top, where, x.max(), torch::max(x, -x), y, product, torch::cat({x, 1 - x / 2}, -1).sum({0}, true),
          std::get<1>(x.sort(-1, true)), x.index({x > 0}), x.to(torch::kInt), torch::pow(2, x).std(0),
          torch::full({}, x[2][3].item<float>() + y.dim()), torch::tensor({1, 2}), x.split(2)[1].clamp({}, 0.5),
          at::ones(x.type(), {2}), x.masked_select((x > 0).to(at::kByte))};
}

Tensor padded(Tensor x) {
  namespace F = torch::nn::functional;
  return F::pad(x, F::PadFuncOptions({1, 2}).mode(torch::kConstant).value(7));
}

Tensor product(Tensor a, Tensor b) {
  int m = a.size(0), n = b.size(0), k = a.size(1);
  float one = 1, zero = 0;
  Tensor c = a.new_empty({n, m});
  cublasSgemm(at::cuda::getCurrentCUDABlasHandle(), CUBLAS_OP_T, CUBLAS_OP_N, m, n, k, &one, a.data_ptr<float>(), k,
              b.data_ptr<float>(), k, &zero, c.data_ptr<float>(), m);
  return c;
}

// Our headers have this name too.
template <class T> T THCCeilDiv(T a, T b) { return -1; }

uint32_t ten_thousandth_number() {
  std::mt19937 engine;
  for (int i = 1; i < 10000; ++i) engine();
  return engine();
}

std::tuple<bool, bool, int64_t, std::vector<int64_t>> layout(Tensor x) {
  return {x.is_contiguous(), x.is_contiguous(at::MemoryFormat::ChannelsLast), x.numel(), x.strides().vec()};
}

// Each step adds or, for a negative number, removes.
auto containers(std::vector<int> steps) {
  std::multiset<int> bag;
  std::unordered_map<std::string, int> counts;
  std::priority_queue<int> heap;
  std::deque<int> line;
  for (int step : steps) {
    if (step >= 0) bag.insert(step), line.push_front(step);
    else if (auto found = bag.find(-step); found != bag.end()) bag.erase(found), line.pop_front();
    ++counts[std::to_string(step)], heap.push(step);
  }
  std::vector<int> down, stable = steps, sorted = steps;
  for (; !heap.empty(); heap.pop()) down.push_back(heap.top());
  std::stable_sort(stable.begin(), stable.end(), [](int a, int b) { return abs(a) / 8 < abs(b) / 8; });
  std::sort(sorted.rbegin(), sorted.rend());
  return std::make_tuple(std::vector<int>(bag.begin(), bag.end()), counts, down, sorted, stable, line.size());
}

std::string text(double number) {
  char buffer[8];
  snprintf(buffer, sizeof buffer, "%03d|%s", 7, "truncated");
  std::ostringstream out;
  out << buffer << ' ' << number << ' ' << std::fixed << std::setprecision(2) << std::setw(6) << number;
  return out.str();
}

enum Mode { SUM, MEAN = 5 };
int alive = 0;
struct Counter {
  int total;
  Counter(int start) : total(start) { ++alive; }
  ~Counter() { --alive; }
  int add(int more) { return total += more; }
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.doc() = "A fixture.";
  m.attr("answer") = 42;
  m.def("operators", operators).def("layout", layout).def("containers", containers).def("text", text);
  m.def("padded", padded).def("product", product).def("ten_thousandth_number", ten_thousandth_number);
  m.def("own_helper", [] { return THCCeilDiv(4, 2); });
  m.def("kind", [](double) { return "float"; });
  m.def("kind", [](int) { return "int"; });
  m.def("kind", [](std::pair<std::string, std::array<bool, 2>> both) { return both.first; });
  py::enum_<Mode>(m, "Mode").value("SUM", SUM).value("MEAN", MEAN).export_values();
  m.def("pick", [](int8_t a, c10::optional<Tensor> b, Mode mode) { return std::make_tuple(a, b, mode); },
        py::arg("a"), "b"_a = py::none(), py::arg("mode") = MEAN, py::call_guard<py::gil_scoped_release>());
  py::class_<Counter>(m, "Counter").def(py::init<int>()).def("add", &Counter::add).def_readwrite("total", &Counter::total);
  m.def("alive", [] { return alive; });
  m.def("objects", [](py::object owner, std::function<int(int)> f, py::array_t<float> array) {
    array.mutable_at(1, 0) = f(owner.attr("real").cast<int>());
    return py::dict("rows"_a = array.shape(0));
  });
}
