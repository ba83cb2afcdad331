# yaml-language-server: $schema=../../docs/gateway.schema.json
#
# A small company's gateway. Give each user a token, check the file, and serve it:
#
#   export ANN_TOKEN=$(openssl rand -hex 32) BOB_TOKEN=$(openssl rand -hex 32) CRM_TOKEN=example
#   duplex-mcp gateway examples/gateway/gateway.yaml --check
#   duplex-mcp gateway examples/gateway/gateway.yaml
#   duplex-mcp inspect http://127.0.0.1:8000/mcp --token $BOB_TOKEN

auth:
  users:
    ann: {token: "${ANN_TOKEN}", groups: [data, admins]}
    bob: {token: "${BOB_TOKEN}", groups: [data, sales]}

audit: ${AUDIT_LOG:-audit.jsonl}

# After a change to a server or to `tools`: duplex-mcp lock gateway.yaml -o mcp.lock.json
lock: mcp.lock.json

mcpServers:
  # A command. It starts in this folder, and each user gets a process of their own.
  orders:
    command: python
    args: [orders.py]
    allow: [data]
    tools:
      query:
        name: find
        description: Find our orders by their status, which is open or shipped.
        arguments:
          tenant: {value: acme}
      cancel: {allow: [admins], confirm: true}
      debug_*: {enabled: false}

  # An HTTP API, whose operations become tools.
  crm:
    openapi: crm.yaml
    base_url: ${CRM_URL:-https://crm.example.com}
    headers: {Authorization: "Bearer ${CRM_TOKEN}"}
    allow: [sales]
    confirm: writes

  # Instructions for the model. With no `allow`, they are for every user.
  handbook:
    skills: skills

  # A remote server, at which each user signs in with their own account. Give it your own URL, and turn it on.
  tracker:
    url: https://tracker.example.com/mcp
    login: true
    disabled: true
