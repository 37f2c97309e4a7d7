// The sizes in which a plugin gives its outputs' shapes. They go to Python as trees.

#pragma once

#include <deque>
#include <limits>

#include "codecs.hpp"
#include "plugins.hpp"

namespace tensorkiln {

class Expressions final : public nvinfer1::IExprBuilder {
public:
    explicit Expressions(Session& session) : session_(session) {}

    std::vector<nvinfer1::DimsExprs> ofInputs(const std::vector<nvinfer1::Dims>& inputs) {
        std::vector<nvinfer1::DimsExprs> shapes;
        shapes.reserve(inputs.size());
        for (const nvinfer1::Dims& dims : inputs) shapes.push_back(ofInput(shapes.size(), dims));
        return shapes;
    }

    // For a size of -1, an expression that stands for that input's axis.
    nvinfer1::DimsExprs ofInput(size_t input, const nvinfer1::Dims& dims) {
        nvinfer1::DimsExprs shape{dims.nbDims, {}};
        for (int32_t axis = 0; axis < dims.nbDims; ++axis) {
            shape.d[axis] = dims.d[axis] < 0 ? add(listed(session_, "input", input, axis)) : constant(dims.d[axis]);
        }
        return shape;
    }

    Value treesOf(const nvinfer1::DimsExprs& shape) const {
        const bool hasRank = shape.nbDims >= 0 && shape.nbDims <= nvinfer1::Dims::MAX_DIMS;
        if (!hasRank || std::count(shape.d, shape.d + shape.nbDims, nullptr) > 0) {
            throw std::runtime_error("the shape of a plugin's output must have from 0 to 8 sizes, none of them null");
        }
        Value trees = Value::of('l');
        for (int32_t axis = 0; axis < shape.nbDims; ++axis) trees.items.push_back(treeOf(*shape.d[axis]));
        return trees;
    }

    const nvinfer1::IDimensionExpr* constant(int64_t value) override { return add(Value::whole(value)); }

    const nvinfer1::IDimensionExpr* operation(nvinfer1::DimensionOperation op, const nvinfer1::IDimensionExpr& first,
                                              const nvinfer1::IDimensionExpr& second) override {
        if (first.isConstant() && second.isConstant())
            return constant(fold(op, treeOf(first).integer, treeOf(second).integer));
        return add(listed(session_, "operation", static_cast<int32_t>(op), treeOf(first), treeOf(second)));
    }

    const nvinfer1::IDimensionExpr* declareSizeTensor(int32_t outputIndex, const nvinfer1::IDimensionExpr& opt,
                                                      const nvinfer1::IDimensionExpr& upper) override {
        return add(listed(session_, "found", outputIndex, treeOf(opt), treeOf(upper)));
    }

private:
    struct Node final : nvinfer1::IDimensionExpr {
        Value tree;
        bool isConstant() const noexcept override { return tree.tag == 'i'; }
        bool isSizeTensor() const noexcept override { return !isConstant() && tree.items.front().text == "found"; }
        Extent getConstantValue() const noexcept override {
            return isConstant() ? static_cast<Extent>(tree.integer) : (std::numeric_limits<Extent>::min)();
        }
    };

    static const Value& treeOf(const nvinfer1::IDimensionExpr& size) { return static_cast<const Node&>(size).tree; }

    static int64_t floorOf(int64_t left, int64_t right) {
        return right == 0 ? 0 : left / right - int64_t{left % right != 0 && (left < 0) != (right < 0)};
    }

    static int64_t fold(nvinfer1::DimensionOperation op, int64_t left, int64_t right) {
        using Operation = nvinfer1::DimensionOperation;
        switch (op) {
            case Operation::kSUM: return left + right;
            case Operation::kPROD: return left * right;
            case Operation::kMAX: return (std::max)(left, right);
            case Operation::kMIN: return (std::min)(left, right);
            case Operation::kSUB: return left - right;
            case Operation::kEQUAL: return int64_t{left == right};
            case Operation::kLESS: return int64_t{left < right};
            case Operation::kFLOOR_DIV: return floorOf(left, right);
            default: return -floorOf(-left, right);
        }
    }

    const Node* add(Value tree) {
        nodes_.emplace_back();
        nodes_.back().tree = std::move(tree);
        return &nodes_.back();
    }

    Session& session_;
    std::deque<Node> nodes_;
};

}  // namespace tensorkiln
