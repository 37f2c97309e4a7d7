#include "archive.hpp"

#include <array>
#include <cstring>
#include <set>

#include "error.hpp"

namespace tk {
namespace {

constexpr const char* cut_short = "it is cut short, or its index is wrong";
constexpr size_t local_header_bytes = 30, index_entry_bytes = 46, end_bytes = 22, locator_bytes = 20;
constexpr uint64_t see_zip64 = 0xFFFFFFFF;

std::string_view part(std::string_view whole, uint64_t start, uint64_t size) {
    require(start <= whole.size() && size <= whole.size() - start, cut_short);
    return whole.substr(start, size);
}

// Like the engine, every processor that it runs on is little-endian.
uint64_t number(std::string_view whole, uint64_t start, size_t size) {
    uint64_t value = 0;
    std::memcpy(&value, part(whole, start, size).data(), size);
    return value;
}

bool has_at(std::string_view whole, size_t start, std::string_view wanted) {
    return start <= whole.size() && whole.substr(start, wanted.size()) == wanted;
}

// Row n gives the remainder of a byte that is followed by n zeros, so that a step can take sixteen bytes.
using CrcTable = std::array<std::array<uint32_t, 256>, 16>;

CrcTable make_crc_table() {
    CrcTable table{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
        uint32_t remainder = byte;
        for (auto& row : table) {
            for (int bit = 0; bit < 8; ++bit) remainder = (remainder >> 1U) ^ ((remainder & 1U) * 0xEDB88320U);
            row[byte] = remainder;
        }
    }
    return table;
}

uint32_t crc32(std::string_view data) {
    static const CrcTable table = make_crc_table();
    uint32_t crc = 0xFFFFFFFF;
    for (; data.size() >= table.size(); data.remove_prefix(table.size())) {
        auto term = [&](unsigned at, uint32_t carried) {
            return table[15 - at][(carried ^ uint8_t(data[at])) & 0xFFU];
        };
        uint32_t rest = 0;
        for (unsigned at = 4; at < table.size(); at += 4) {
            rest ^= term(at, 0) ^ term(at + 1, 0) ^ term(at + 2, 0) ^ term(at + 3, 0);
        }
        crc = rest ^ term(0, crc) ^ term(1, crc >> 8U) ^ term(2, crc >> 16U) ^ term(3, crc >> 24U);
    }
    for (const char byte : data) crc = (crc >> 8U) ^ table[0][(crc ^ uint8_t(byte)) & 0xFFU];
    return ~crc;
}

void check_kind(std::string_view file, const std::string& subject) {
    if (file.empty())
        fail(TK_ERROR_ENGINE, subject, " is empty. Copy it again, or rebuild it with `tensorkiln build`.");
    if (has_at(file, 0, "ptrt") || has_at(file, 0, "ftrt")) {
        fail(TK_ERROR_ENGINE, subject, " is a plan built by NVIDIA's TensorRT, which tensorkiln can't run. ",
             "Delete it, and build the engine again from its model with tensorkiln.");
    }
    if (has_at(file, 0, "version https://git-lfs"))
        fail(TK_ERROR_ENGINE, subject, " is a Git LFS pointer, not the file itself. Run `git lfs pull`.");
    if (has_at(file, file.find_first_not_of("\xEF\xBB\xBF \t\r\n"), "<"))
        fail(TK_ERROR_ENGINE, subject, " is a web page or XML. Download the raw file.");
    if (!has_at(file, 0, "PK") || !has_at(file, local_header_bytes, "plan.json")) {
        fail(TK_ERROR_ENGINE, subject, " is not a tensorkiln engine. ",
             file[0] == 8 ? "It may be an ONNX model: build an engine from it" : "Build one from an ONNX model",
             " with `tensorkiln build`.");
    }
}

std::string_view find_index(std::string_view file) {
    const size_t end = file.rfind("PK\5\6", file.size() - end_bytes);
    require(end != std::string_view::npos, cut_short);
    if (end >= locator_bytes && has_at(file, end - locator_bytes, "PK\6\7")) {
        const std::string_view record = part(file, number(file, end - locator_bytes + 8, 8), 56);
        return part(file, number(record, 48, 8), number(record, 40, 8));
    }
    return part(file, number(file, end + 16, 4), number(file, end + 12, 4));
}

std::string_view zip64_field(std::string_view extra) {
    while (extra.size() >= 4) {
        const std::string_view field = part(extra, 4, number(extra, 2, 2));
        if (number(extra, 0, 2) == 1) return field;
        extra.remove_prefix(4 + field.size());
    }
    return {};
}

}  // namespace

Members read_archive(std::string_view file, const std::string& subject) {
    check_kind(file, subject);
    Members members;
    std::set<uint64_t> starts, ends;
    for (std::string_view index = find_index(file); !index.empty();) {
        require(has_at(index, 0, "PK\1\2"), cut_short);
        require(number(index, 10, 2) == 0, "it has been compressed");
        const std::string_view name = part(index, index_entry_bytes, number(index, 28, 2));
        const std::string_view extra = part(index, index_entry_bytes + name.size(), number(index, 30, 2));
        // The two sizes and the place. Those that don't fit are in the extra field, in this order.
        std::array<uint64_t, 3> fields{number(index, 24, 4), number(index, 20, 4), number(index, 42, 4)};
        size_t wide = 0;
        for (uint64_t& field : fields) field = field == see_zip64 ? number(zip64_field(extra), 8 * wide++, 8) : field;
        const std::string_view header = part(file, fields[2], local_header_bytes);
        // No checksum covers the index, and without this a flipped bit would hide an optional member.
        require(part(file, fields[2] + header.size(), number(header, 26, 2)) == name, cut_short);
        const uint64_t start = fields[2] + header.size() + number(header, 26, 2) + number(header, 28, 2);
        const std::string_view data = part(file, start, fields[0]);
        if (crc32(data) != number(index, 16, 4)) throw Damage(text("the checksum of ", quote(name), " is wrong"));
        members[std::string(name)] = data;
        starts.insert(fields[2]);
        ends.insert(start + data.size());
        index.remove_prefix(
            part(index, 0, index_entry_bytes + name.size() + extra.size() + number(index, 32, 2)).size());
    }
    for (const uint64_t end : ends) {
        require(starts.count(end) > 0 || !has_at(file, end, "PK\3\4"), "a part is missing from its index");
    }
    return members;
}

}  // namespace tk
