#include "export/held_out.h"

#include "base/error.h"
#include "base/json.h"
#include "models/json_fields.h"
#include "train/train_data.h"

namespace temper {

CheckRows rows_to_check(const Json& record, const Path& record_file, const TextCodec& codec) {
  const JsonFields fields(record, record_file.string());
  const std::optional<JsonFields> options = fields.object("options");
  const std::optional<JsonFields> data = fields.object("data");
  if (!options || !data) fields.reject(options ? "data" : "options", "an object");
  if (const Json* count = data->find("rows_held_out"); count != nullptr && *count == 0)
    fail("the run held out no rows");
  const Json* seed = options->find("seed");
  if (seed == nullptr || !seed->is_number_unsigned()) options->reject("seed", "a whole number");

  const TrainOptions training{.data = data->text("file"),
                              .read = {data->text("columns", ""), data->text("text_rows", "file"),
                                       data->flag("skip_bad_rows", false), data->text("encoding", "")},
                              .valid = data->text("valid_file", options->text("valid", "")),
                              .seed = seed->get<uint64_t>()};
  const int64_t max_length = options->count("max_length");
  std::vector<Example> examples;
  if (data->find("valid_file") != nullptr) {  // the rows to train on need not be there any more
    examples = load_dataset(training.valid, codec, {max_length, training.read, true}).examples;
  } else {
    const TrainData rows(training, codec, max_length);
    for (const Example* row : rows.valid) examples.push_back(*row);
  }
  if (fingerprint(rows_of(examples)) != data->text("valid_fingerprint"))
    fail("{}: the rows that the run held out have changed", data->text("valid_file", training.data));
  return {std::move(examples)};
}

}  // namespace temper
