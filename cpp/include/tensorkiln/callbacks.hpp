// What a program gives a build to call: calibrators, an algorithm selector and a progress monitor, and its logger.

#pragma once

#include "codecs.hpp"

namespace nvinfer1 {

class IInt8Calibrator {
public:
    virtual ~IInt8Calibrator() = default;

    virtual int32_t getBatchSize() const = 0;
    // Set each binding to a device's address, and return true; or false at the end.
    virtual bool getBatch(void* bindings[], const char* names[], int32_t nbBindings) = 0;
    virtual const void* readCalibrationCache(size_t& length) = 0;
    virtual void writeCalibrationCache(const void* ptr, size_t length) = 0;
    virtual CalibrationAlgoType getAlgorithm() = 0;
    // Only the legacy algorithm has one.
    virtual double getQuantile() const { return 0.9999; }
};

class IInt8EntropyCalibrator : public IInt8Calibrator {
public:
    CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kENTROPY_CALIBRATION; }
};

class IInt8EntropyCalibrator2 : public IInt8Calibrator {
public:
    CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kENTROPY_CALIBRATION_2; }
};

class IInt8MinMaxCalibrator : public IInt8Calibrator {
public:
    CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kMINMAX_CALIBRATION; }
};

class IInt8LegacyCalibrator : public IInt8Calibrator {
public:
    CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kLEGACY_CALIBRATION; }
    // These are never called.
    virtual double getRegressionCutoff() const { return 1; }
    virtual const void* readHistogramCache(size_t&) { return nullptr; }
    virtual void writeHistogramCache(const void*, size_t) {}
};

class IAlgorithmIOInfo : public tensorkiln::Remote {
public:
    TensorFormat getTensorFormat() const noexcept { return get<TensorFormat>("tensor_format"); }
    DataType getDataType() const noexcept { return get<DataType>("dtype"); }
    Dims getStrides() const noexcept { return get<Dims>("strides"); }
    int64_t getVectorizedDim() const noexcept { return get<int64_t>("vectorized_dim"); }
    int64_t getComponentsPerElement() const noexcept { return get<int64_t>("components_per_element"); }
};

class IAlgorithmVariant : public tensorkiln::Remote {
public:
    int64_t getImplementation() const noexcept { return get<int64_t>("implementation"); }
    int64_t getTactic() const noexcept { return get<int64_t>("tactic"); }
};

class IAlgorithmContext : public tensorkiln::Remote {
public:
    const char* getName() const noexcept { return get<const char*>("name"); }
    int32_t getNbInputs() const noexcept { return get<int32_t>("num_inputs"); }
    int32_t getNbOutputs() const noexcept { return get<int32_t>("num_outputs"); }
    Dims getDimensions(int32_t index, OptProfileSelector select) const noexcept {
        const auto shapes = call<std::vector<Dims>>("get_shape", index);
        return static_cast<size_t>(select) < shapes.size() ? shapes[static_cast<size_t>(select)] : tensorkiln::noDims();
    }
};

class IAlgorithm : public tensorkiln::Remote {
public:
    const IAlgorithmVariant& getAlgorithmVariant() const noexcept {
        const auto* variant = get<const IAlgorithmVariant*>("algorithm_variant");
        return variant != nullptr ? *variant : standIn<IAlgorithmVariant>();
    }
    const IAlgorithmIOInfo& getAlgorithmIOInfo(int32_t index) const noexcept {
        const IAlgorithmIOInfo* info = getAlgorithmIOInfoByIndex(index);
        return info != nullptr ? *info : standIn<IAlgorithmIOInfo>();
    }
    const IAlgorithmIOInfo* getAlgorithmIOInfoByIndex(int32_t index) const noexcept {
        return call<const IAlgorithmIOInfo*>("get_algorithm_io_info", index);
    }
    float getTimingMSec() const noexcept { return get<float>("timing_msec"); }
    size_t getWorkspaceSize() const noexcept { return get<size_t>("workspace_size"); }
};

// What it is shown lasts until it returns.
class IAlgorithmSelector {
public:
    virtual ~IAlgorithmSelector() = default;

    // Writes the numbers of the choices that it allows, and returns how many.
    virtual int32_t selectAlgorithms(const IAlgorithmContext& context, const IAlgorithm* const* choices,
                                     int32_t nbChoices, int32_t* selection) = 0;
    virtual void reportAlgorithms(const IAlgorithmContext* const* algoContexts, const IAlgorithm* const* algoChoices,
                                  int32_t nbAlgorithms) = 0;
};

class IProgressMonitor {
public:
    virtual ~IProgressMonitor() = default;

    virtual void phaseStart(const char* phaseName, const char* parentPhase, int32_t nbSteps) = 0;
    // False cancels the build.
    virtual bool stepComplete(const char* phaseName, int32_t step) = 0;
    virtual void phaseFinish(const char* phaseName) = 0;
};

}  // namespace nvinfer1

namespace tensorkiln {

// Offers Python an object of the program's, for which `Answers::answer` speaks.
template <class T, class Answers>
struct Offering {
    static Value encode(Session& session, T* object) {
        if (object == nullptr) return {};
        Session* own = &session;
        return session.offer(Answers::kind(), object, [own, object](const std::string& method, const Value& given) {
            Scope scope(own->shared_from_this());
            try {
                return Answers::answer(*object, method, given, scope);
            } catch (...) {
                complain(own->logger, Answers::kind(), caught());
                throw;
            }
        });
    }

    static T* decode(Scope& scope, const Value& record) { return static_cast<T*>(scope.session->offered(record)); }
};

template <>
struct Codec<nvinfer1::ILogger*> : Offering<nvinfer1::ILogger, Codec<nvinfer1::ILogger*>> {
    static const char* kind() { return "Logger"; }

    static Value answer(nvinfer1::ILogger& logger, const std::string&, const Value& given, Scope&) {
        tell(logger, static_cast<nvinfer1::ILogger::Severity>(given[0].integer), given[1].text);
        return {};
    }
};

template <>
struct Codec<nvinfer1::IInt8Calibrator*> : Offering<nvinfer1::IInt8Calibrator, Codec<nvinfer1::IInt8Calibrator*>> {
    static const char* kind() { return "Calibrator"; }

    static Value answer(nvinfer1::IInt8Calibrator& calibrator, const std::string& method, const Value& given,
                        Scope& scope) {
        Session& session = *scope.session;
        if (method == "algorithm") return tensorkiln::encode(session, calibrator.getAlgorithm());
        if (method == "quantile") return tensorkiln::encode(session, calibrator.getQuantile());
        if (method == "batch_size") return tensorkiln::encode(session, calibrator.getBatchSize());
        if (method == "batch") return batch(calibrator, tensorkiln::decode<std::vector<const char*>>(scope, given[0]));
        if (method == "fetch")
            return fetch(reinterpret_cast<const char*>(given[0].integer), given[1].integer, given[2].integer != 0);
        if (method == "read_cache") {
            Bytes cache{nullptr, 0};
            cache.data = calibrator.readCalibrationCache(cache.size);
            return tensorkiln::encode(session, cache);
        }
        calibrator.writeCalibrationCache(given[0].text.data(), given[0].text.size());
        return {};
    }

    static Value batch(nvinfer1::IInt8Calibrator& calibrator, std::vector<const char*> names) {
        std::vector<void*> bindings(names.size());
        if (!calibrator.getBatch(bindings.data(), names.data(), static_cast<int32_t>(names.size()))) bindings.clear();
        Value addresses = Value::of('l');
        for (void* binding : bindings) addresses.items.push_back(Value::whole(reinterpret_cast<intptr_t>(binding)));
        return addresses;
    }

    static Value fetch(const char* address, size_t size, bool isOnHost) {
        Value bytes = Value::of('y', isOnHost ? std::string(address, size) : std::string(size, '\0'));
        if (!isOnHost && tk_trt_copy_to_host(&bytes.text[0], address, size) != TK_OK) {
            throw std::runtime_error(std::string("The calibrator's getBatch must give addresses on the device. ") +
                                     tk_last_error());
        }
        return bytes;
    }
};

template <>
struct Codec<nvinfer1::IAlgorithmSelector*>
    : Offering<nvinfer1::IAlgorithmSelector, Codec<nvinfer1::IAlgorithmSelector*>> {
    static const char* kind() { return "Selector"; }

    static Value answer(nvinfer1::IAlgorithmSelector& selector, const std::string& method, const Value& given,
                        Scope& scope) {
        const auto choices = tensorkiln::decode<std::vector<const nvinfer1::IAlgorithm*>>(scope, given[1]);
        const auto count = static_cast<int32_t>(choices.size());
        if (method == "report") {
            const auto contexts = tensorkiln::decode<std::vector<const nvinfer1::IAlgorithmContext*>>(scope, given[0]);
            selector.reportAlgorithms(contexts.data(), choices.data(), count);
            return {};
        }
        std::vector<int32_t> selection(choices.size());
        const auto* context = tensorkiln::decode<const nvinfer1::IAlgorithmContext*>(scope, given[0]);
        const int32_t chosen = selector.selectAlgorithms(*context, choices.data(), count, selection.data());
        return tensorkiln::encode(*scope.session, listOf(selection.data(), (std::min)(chosen, count)));
    }
};

template <>
struct Codec<nvinfer1::IProgressMonitor*> : Offering<nvinfer1::IProgressMonitor, Codec<nvinfer1::IProgressMonitor*>> {
    static const char* kind() { return "Monitor"; }

    static Value answer(nvinfer1::IProgressMonitor& monitor, const std::string& method, const Value& given,
                        Scope& scope) {
        const char* phase = given[0].text.c_str();
        if (method == "step")
            return tensorkiln::encode(*scope.session,
                                      monitor.stepComplete(phase, static_cast<int32_t>(given[1].integer)));
        if (method == "start") {
            monitor.phaseStart(phase, given[1].isNone() ? nullptr : given[1].text.c_str(),
                               static_cast<int32_t>(given[2].integer));
        } else {
            monitor.phaseFinish(phase);
        }
        return {};
    }
};

}  // namespace tensorkiln
