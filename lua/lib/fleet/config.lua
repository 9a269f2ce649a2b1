-- Changes the fleet's config. Its flags are those of the replica that started last, so a rolling
-- restart changes them once. When that one is gone, the next to call takes its place.
local backends, pools, stats = require('fleet/backends'), require('fleet/pools'), require('fleet/stats')

local config = {}

-- Makes or drops the groups' pools of a backend's models: a command for each pool, and not for each member.
local function derive_group_pools(tx, backend, is_done)
  local role, group = backend.role, backend.group
  local start = backend.state == 'serving' and role ~= 'mixed' and pools.key(tx, role, nil, group)
  if not start or is_done[start .. backend.listing] then
    return
  elseif not tx.config.pair_by_group then
    redis.call('DEL', start)
  end
  is_done[start .. backend.listing] = true
  for _, model in ipairs(cjson.decode(backend.listing)) do
    local key, pool = start .. ':' .. model, { role = role, model = model, group = group }
    is_done[key] = is_done[key] or pools.refresh(tx, pool, pools.key(tx, role, model))
  end
end

local function reload(tx)
  local before, is_same, is_done = tx.config, true, {}
  tx:read_config()
  tx:set('admission_due', 1)
  for _, name in ipairs({ 'policy', 'pair_by_group', 'max_inflight', 'max_prefill_inflight' }) do
    is_same = is_same and before[name] == tx.config[name]
  end
  local addresses = is_same and {} or backends.addresses(tx)
  for _, address in ipairs(addresses) do
    pools.rescore(tx, stats.reread(tx, address))
  end
  for _, address in ipairs(before.pair_by_group ~= tx.config.pair_by_group and addresses or {}) do
    derive_group_pools(tx, stats.of(tx, address), is_done)
  end
end

function config.adopt_flags(tx, rules, is_starting)
  local author = tx.meta.rules_by
  if is_starting or not author or redis.call('SISMEMBER', tx:key('replicas'), author) == 0 then
    tx:set('rules_by', tx.replica)
    if rules ~= tx.meta.rules then
      tx:set('rules', rules)
      reload(tx)
    end
  end
end

-- `applied` is the Applied of proxy/config/applied.py. Its `rules` are also in `meta`, which every script reads.
function config.apply(tx, applied, cause)
  redis.call('HSET', tx:key('config'), 'version', string.format('%d', applied.version), 'config', applied.config,
    'rules', applied.rules, 'file', applied.file, 'earlier_files', applied.earlier_files,
    'is_closed', applied.is_closed and 1 or 0)
  tx:set('applied', applied.rules)
  reload(tx)
  tx:publish({ event = 'config', version = applied.version, cause = cause })
end

return config
