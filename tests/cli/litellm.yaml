# A made-up team's configuration, in Zürich.
model_list:
  - model_name: smart
    litellm_params:
      model: azure/gpt-east
      api_base: https://east.openai.azure.com/
      api_key: os.environ/AZURE_EAST
      api_version: 2024-10-21
      rpm: 300
  - model_name: smart
    litellm_params:
      model: azure/gpt-west
      litellm_credential_name: west
      rpm: 100
      timeout: 45
  - model_name: claude-sonnet-4.5
    litellm_params:
      model: bedrock/converse/us.anthropic.claude-sonnet-4-5
      aws_region_name: us-east-1
      aws_access_key_id: os.environ/AWS_ACCESS_KEY_ID
      aws_secret_access_key: typed-in-aws-secret-0123456789
      order: 2
  - model_name: claude-sonnet-4.5
    litellm_params:
      model: claude-sonnet-4-5
      temperature: 0.2
      order: 1
  - model_name: long
    litellm_params: {model: vertex_ai/gemini-2.5-pro, vertex_project: atlas, vertex_location: europe-west6}
  - model_name: local
    litellm_params:
      model: openai/org/qwen3
      api_base: http://127.0.0.1:8000/v1/
      api_key: none
      extra_headers: {X-Gate: typed-in-header-0123456789, X-Title: Atlas}
      extra_body: {chat_template_kwargs: {enable_thinking: false}}
    model_info: {input_cost_per_token: 1e-7, output_cost_per_token: 0.0000004, mode: chat}
  - model_name: cheap
    litellm_params: {model: deepseek/deepseek-chat, api_key: sk-typed-in-0123456789}
  - model_name: "groq/*"
    litellm_params: {model: "groq/*"}
  - model_name: "*"
    litellm_params: {model: "openai/*"}
  - model_name: "claude-*"
    litellm_params: {model: "anthropic/claude-*"}
  - model_name: old
    litellm_params: {model: sagemaker/llama, api_key: sk-typed-in-unused-0123456789}

credential_list:
  - credential_name: west
    credential_values: {api_base: "https://west.openai.azure.com/openai/deployments/gpt-west", api_key: os.environ/AZURE_WEST}

router_settings:
  routing_strategy: least-busy
  model_group_alias: {gpt-4: smart}
  fallbacks: [{smart: [cheap, nowhere]}, {cheap: [groq/llama, smart]}]
  redis_password: typed-in-redis-0123456789

litellm_settings:
  context_window_fallbacks: [{smart: [long]}]
  request_timeout: 600
  json_logs: true
  drop_params: true
  success_callback: [langfuse]

general_settings:
  master_key: sk-typed-in-master-0123456789
  database_url: postgresql://user:typed-in-password@db.invalid/litellm

guardrails:
  - {guardrail_name: pii, litellm_params: {guardrail: presidio, api_key: typed-in-guard-0123456789}}

environment_variables:
  LANGFUSE_SECRET_KEY: typed-in-langfuse-0123456789
