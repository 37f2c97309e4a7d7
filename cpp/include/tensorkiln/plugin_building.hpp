// Answering a build's questions about a plugin. Python asks them all as it would of an IPluginV2DynamicExt.

#pragma once

#include "built_in.hpp"
#include "expressions.hpp"
#include "plugin_running.hpp"

namespace tensorkiln {

template <>
struct Codec<OwnField> {
    static Value encode(Session& session, const OwnField& field) {
        return Value::of('r', "Field",
                         listed(session, field.name.c_str(), field.type, Value::of('y', field.data)).items);
    }
};

class BuildingPlugin {
public:
    // Python gets this copy for as long as it likes, so the program may destroy its own.
    static Value offer(Session& session, const Plugin& plugin) {
        if (plugin->tensorkilnKind() == PluginKind::builtIn) {
            const auto& own = static_cast<const BuiltInPlugin&>(*plugin);
            return Value::of('r', "BuiltIn", listed(session, own.type.c_str(), own.layer.c_str(), own.fields).items);
        }
        Session* own = &session;
        Value details = listed(session, plugin->getPluginType(), plugin->getPluginVersion(),
                               orEmpty(plugin->getPluginNamespace()), plugin->getNbOutputs());
        auto handler = [own, plugin](const std::string& method, const Value& given) {
            return BuildingPlugin(*own, *plugin).answer(method, given);
        };
        return session.offer("Plugin", plugin.get(), handler, std::move(details.items));
    }

private:
    using Descs = std::vector<nvinfer1::PluginTensorDesc>;

    BuildingPlugin(Session& session, nvinfer1::IPluginV2& plugin)
        : session_(session), scope_(session.shared_from_this()), plugin_(plugin), kind_(plugin.tensorkilnKind()) {}

    nvinfer1::IPluginV2Ext& extended() const { return static_cast<nvinfer1::IPluginV2Ext&>(plugin_); }
    nvinfer1::IPluginV2IOExt& withFormats() const { return static_cast<nvinfer1::IPluginV2IOExt&>(plugin_); }
    nvinfer1::IPluginV2DynamicExt& dynamic() const { return static_cast<nvinfer1::IPluginV2DynamicExt&>(plugin_); }

    Value answer(const std::string& method, const Value& given) {
        auto number = [&](size_t place) { return static_cast<int32_t>(given[place].integer); };
        if (method == "clone") return offer(session_, ownPlugin(plugin_.clone(), "clone"));
        if (method == "output_type")
            return encode(session_, outputType(number(0), decode<std::vector<nvinfer1::DataType>>(scope_, given[1])));
        if (method == "output_shape")
            return outputShape(number(0), decode<std::vector<nvinfer1::Dims>>(scope_, given[1]));
        if (method == "supports") return encode(session_, supports(number(0), descsIn(given[1]), number(2)));
        if (method == "workspace") return encode(session_, workspace(given[0], number(1)));
        if (method == "configure") {
            configure(given[0], number(1));
            return {};
        }
        Value state = Value::of('y', std::string(plugin_.getSerializationSize(), '\0'));
        plugin_.serialize(&state.text[0]);
        return state;
    }

    // As this plugin sees a shape.
    nvinfer1::Dims seen(nvinfer1::Dims dims) const {
        if (kind_ == PluginKind::dynamicExt) return dims;
        if (dims.nbDims < 1 || std::count(dims.d + 1, dims.d + dims.nbDims, -1) > 0) {
            throw std::runtime_error(
                "a plugin's tensors must have a batch and no other dynamic size, unless it derives from "
                "IPluginV2DynamicExt");
        }
        std::copy(dims.d + 1, dims.d + dims.nbDims, dims.d);
        dims.d[--dims.nbDims] = 0;
        return dims;
    }

    Descs descsIn(const Value& list) {
        Descs descs;
        for (const Value& item : list.items) {
            descs.push_back(
                describe(seen(decode<nvinfer1::Dims>(scope_, item[0])), decode<nvinfer1::DataType>(scope_, item[1])));
        }
        return descs;
    }

    nvinfer1::DataType outputType(int32_t index, const std::vector<nvinfer1::DataType>& types) const {
        if (kind_ == PluginKind::plain) return types.at(0);
        return extended().getOutputDataType(index, types.data(), static_cast<int32_t>(types.size()));
    }

    Value outputShape(int32_t index, std::vector<nvinfer1::Dims> inputs) {
        const auto count = static_cast<int32_t>(inputs.size());
        Expressions sizes(session_);
        std::vector<nvinfer1::DimsExprs> shapes;
        shapes.reserve(inputs.size());
        for (const nvinfer1::Dims& dims : inputs) shapes.push_back(sizes.ofInput(shapes.size(), dims));
        if (kind_ == PluginKind::dynamicExt)
            return sizes.treesOf(dynamic().getOutputDimensions(index, shapes.data(), count, sizes));
        // A constant is shared by the batch.
        size_t batched = 0;
        while (batched + 1 < inputs.size() && inputs[batched].d[0] == 1) ++batched;
        for (nvinfer1::Dims& dims : inputs) dims = seen(dims);
        Value trees = encode(session_, plugin_.getOutputDimensions(index, inputs.data(), count));
        trees.items.insert(trees.items.begin(), sizes.treesOf(shapes.at(batched))[0]);
        return trees;
    }

    bool supports(int32_t place, const Descs& descs, int32_t inputs) const {
        const int32_t outputs = static_cast<int32_t>(descs.size()) - inputs;
        if (kind_ == PluginKind::dynamicExt)
            return dynamic().supportsFormatCombination(place, descs.data(), inputs, outputs);
        if (kind_ == PluginKind::ioExt)
            return withFormats().supportsFormatCombination(place, descs.data(), inputs, outputs);
        return plugin_.supportsFormat(descs.at(place).type, nvinfer1::PluginFormat::kLINEAR);
    }

    // Each item is a shape, a type, and the min, opt and max shapes.
    void configure(const Value& list, int32_t inputs) {
        const Descs descs = descsIn(list);
        const int32_t outputs = static_cast<int32_t>(descs.size()) - inputs;
        std::vector<nvinfer1::DynamicPluginTensorDesc> ranges;
        std::vector<nvinfer1::Dims> shapes;
        std::vector<nvinfer1::DataType> types;
        const std::unique_ptr<bool[]> isShared(new bool[descs.size()]());
        for (size_t at = 0; at < descs.size(); ++at) {
            auto end = [&](size_t place) { return decode<nvinfer1::Dims>(scope_, list[at][place]); };
            ranges.push_back({descs[at], end(2), end(4), end(3)});
            shapes.push_back(descs[at].dims);
            types.push_back(descs[at].type);
        }
        const auto batch = static_cast<int32_t>(ranges.back().max.d[0]);
        const auto linear = nvinfer1::PluginFormat::kLINEAR;
        for (int32_t at = 0; at < inputs; ++at) isShared[at] = ranges[at].max.d[0] != batch;
        if (kind_ == PluginKind::dynamicExt) {
            dynamic().configurePlugin(ranges.data(), inputs, ranges.data() + inputs, outputs);
        } else if (kind_ == PluginKind::ioExt) {
            withFormats().configurePlugin(descs.data(), inputs, descs.data() + inputs, outputs);
        } else if (kind_ == PluginKind::ext) {
            extended().configurePlugin(shapes.data(), inputs, shapes.data() + inputs, outputs, types.data(),
                                       types.data() + inputs, isShared.get(), isShared.get() + inputs, linear, batch);
        } else {
            plugin_.configureWithFormat(shapes.data(), inputs, shapes.data() + inputs, outputs, types[0], linear,
                                        batch);
        }
    }

    size_t workspace(const Value& largest, int32_t inputs) {
        if (kind_ != PluginKind::dynamicExt)
            return plugin_.getWorkspaceSize(static_cast<int32_t>(largest[inputs][0][0].integer));
        const Descs descs = descsIn(largest);
        return dynamic().getWorkspaceSize(descs.data(), inputs, descs.data() + inputs,
                                          static_cast<int32_t>(descs.size()) - inputs);
    }

    Session& session_;
    Scope scope_;
    nvinfer1::IPluginV2& plugin_;
    PluginKind kind_;
};

template <>
struct Codec<nvinfer1::IPluginV2*> {
    static Value encode(Session& session, nvinfer1::IPluginV2* plugin) {
        return BuildingPlugin::offer(session, ownPlugin(plugin->clone(), "clone"));
    }
    static nvinfer1::IPluginV2* decode(Scope& scope, const Value& record) {
        return static_cast<nvinfer1::IPluginV2*>(scope.session->offered(record));
    }
};

template <>
struct Codec<nvinfer1::IPluginCreator*> {
    static Value encode(Session& session, nvinfer1::IPluginCreator* creator) {
        Session* own = &session;
        auto create = [own, creator](const std::string&, const Value& given) {
            std::vector<nvinfer1::PluginField> fields;
            for (const Value& field : given[1].items) {
                const auto type = static_cast<nvinfer1::PluginFieldType>(field[1].integer);
                fields.emplace_back(field[0].text.c_str(), field[2].text.data(), type,
                                    static_cast<int32_t>(field[3].integer));
            }
            const nvinfer1::PluginFieldCollection collection{static_cast<int32_t>(fields.size()), fields.data()};
            return BuildingPlugin::offer(
                *own, ownPlugin(creator->createPlugin(given[0].text.c_str(), &collection), "createPlugin"));
        };
        std::vector<OwnField> fields;
        const nvinfer1::PluginFieldCollection* declared = creator->getFieldNames();
        for (int32_t at = 0; declared != nullptr && at < declared->nbFields; ++at) {
            fields.push_back({orEmpty(declared->fields[at].name), declared->fields[at].type, {}});
        }
        Value details = listed(session, creator->getPluginName(), creator->getPluginVersion(),
                               orEmpty(creator->getPluginNamespace()), fields);
        return session.offer("Creator", creator, create, std::move(details.items));
    }
};

inline std::vector<nvinfer1::IPluginCreator*> registeredCreators() {
    int32_t count = 0;
    nvinfer1::IPluginCreator* const* creators = getPluginRegistry()->getPluginCreatorList(&count);
    return listOf(creators, count);
}

}  // namespace tensorkiln
