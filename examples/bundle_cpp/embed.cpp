// Turns sentences into embeddings with a bundled text encoder, such as MiniLM. It needs
// onnxruntime's own library, and neither Python nor arena. See docs/bundles.md.
//
//   embed device/minilm.onnx [poet.onnx_adapter]
//
// Each line of input has the token ids of one sentence. Each line of output has its embedding.
#include <onnxruntime_cxx_api.h>

#include <cmath>
#include <filesystem>
#include <iostream>
#include <iterator>
#include <map>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace fs = std::filesystem;

static Ort::Session open_session(const Ort::Env &environment, const fs::path &model) {
    Ort::SessionOptions options;
    // With the library, matrices are read where they lie. Without it, onnxruntime copies them.
    const auto library = fs::absolute(model).replace_filename("libtensor_arena_ops.so");
    if (fs::exists(library)) {
        options.RegisterCustomOpsLibrary(library.c_str());
        // A graph that has a portable one beside it is optimised already.
        const auto portable = fs::path(model).replace_extension(".portable");
        if (portable != model && fs::exists(portable))
            options.SetGraphOptimizationLevel(ORT_DISABLE_ALL);
    }
    return Ort::Session(environment, model.c_str(), options);
}

// The mean of the tokens' vectors, scaled to length 1.
static std::vector<float> pool(const Ort::Value &tokens) {
    const auto info = tokens.GetTensorTypeAndShapeInfo();
    if (info.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT ||
        info.GetDimensionsCount() != 3)
        throw std::runtime_error("the first output must be a float32 vector for each token");
    const float *values = tokens.GetTensorData<float>();
    std::vector<float> sum(info.GetShape().back());
    for (size_t i = 0, count = info.GetElementCount(); i < count; i++)
        sum[i % sum.size()] += values[i];
    const float length = std::sqrt(std::inner_product(sum.begin(), sum.end(), sum.begin(), 0.0f));
    for (float &value : sum) value /= length;
    return sum;
}

static std::vector<float> embed(Ort::Session &session, const Ort::RunOptions &run,
                                const std::vector<int64_t> &ids) {
    std::map<std::string, std::vector<int64_t>> feeds = {
        {"input_ids", ids},
        {"attention_mask", std::vector<int64_t>(ids.size(), 1)},
        {"token_type_ids", std::vector<int64_t>(ids.size(), 0)},
    };
    const int64_t shape[] = {1, static_cast<int64_t>(ids.size())};
    const auto cpu = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    std::vector<const char *> names;
    std::vector<Ort::Value> inputs;
    for (const std::string &wanted : session.GetInputNames()) {
        const auto feed = feeds.find(wanted);
        if (feed == feeds.end()) throw std::runtime_error("no text encoder takes " + wanted);
        names.push_back(feed->first.c_str());
        inputs.push_back(Ort::Value::CreateTensor(cpu, feed->second.data(), ids.size(), shape, 2));
    }
    const std::string output = session.GetOutputNames().front();
    const char *outputs[] = {output.c_str()};
    return pool(session.Run(run, names.data(), inputs.data(), inputs.size(), outputs, 1).front());
}

int main(int count, char **arguments) try {
    if (count != 2 && count != 3) throw std::runtime_error("usage: embed MODEL [ADAPTER] < IDS");
    const Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
    Ort::Session session = open_session(environment, arguments[1]);

    Ort::LoraAdapter adapter(nullptr); // It must outlive the runs that use it.
    Ort::RunOptions run;
    if (count == 3) {
        adapter = Ort::LoraAdapter::CreateLoraAdapter(arguments[2], nullptr);
        run.AddActiveLoraAdapter(adapter);
    }

    for (std::string line; std::getline(std::cin, line);) {
        std::istringstream words(line);
        const std::vector<int64_t> ids(std::istream_iterator<int64_t>(words), {});
        if (ids.empty() || !words.eof()) throw std::runtime_error("expected token ids: " + line);
        for (const float value : embed(session, run, ids)) std::cout << value << ' ';
        std::cout << std::endl;
    }
} catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
