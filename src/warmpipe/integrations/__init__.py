"""All that is known of diffusers, peft, accelerate and transformers."""
