"""Fine-tunes ./model on ./data with Transformers' Trainer."""

import dataclasses

import datasets
import peft
import transformers


@dataclasses.dataclass
class Method:
    lora: bool = False


parser = transformers.HfArgumentParser([transformers.TrainingArguments, Method])
arguments, method = parser.parse_args_into_dataclasses()
transformers.set_seed(arguments.seed)
tokenizer = transformers.AutoTokenizer.from_pretrained("model")
model = transformers.AutoModelForCausalLM.from_pretrained("model")
if method.lora:
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4))
data = datasets.load_dataset("data", split="train")
trainer = transformers.Trainer(
    model,
    arguments,
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=data.map(lambda row: tokenizer(row["text"]), remove_columns="text"),
)
trainer.train()
trainer.save_model()
