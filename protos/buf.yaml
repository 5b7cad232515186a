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
