version: v2
lint:
  use:
    - STANDARD
    - COMMENT_FIELD
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_SERVICE
  except:
    # A service is named for its subject: `Spawn`, `Endpoints`.
    - SERVICE_SUFFIX
breaking:
  use:
    - FILE
  ignore_only:
    # Names that only a proc and its own host agent use have changed. The wire format has not.
    FIELD_SAME_NAME: [mesh_api/v1/agent.proto]
    FIELD_SAME_JSON_NAME: [mesh_api/v1/agent.proto]
    FIELD_SAME_TYPE: [mesh_api/v1/agent.proto]
    # `Host.Tunnel` has replaced `Memory.Offer`, which only a coordinator called.
    MESSAGE_NO_DELETE: [mesh_api/v1/agent.proto, mesh_api/v1/memory.proto]
    RPC_NO_DELETE: [mesh_api/v1/memory.proto]
    # `Batch.confirm` has replaced `Receipt.urgent`, which only host agents set.
    FIELD_NO_DELETE: [mesh_api/v1/common.proto]
