-- Changes the fleet's config. Its flags are those of the replica that started last, so a rolling
-- restart changes them once. When that one is gone, the next to call takes its place.
--include lib/fleet/backend
--export adopt_config, store_applied

-- Makes or drops the groups' pools of each model: a command for each pool, and not for each member.
local function derive_group_pools(addresses)
  local is_done = {}
  for _, address in ipairs(addresses) do
    local backend = stats_of(address)
    local role, group = backend.role, backend.group
    local group_pool = backend.state == 'serving' and role ~= 'mixed' and pool_key(role, nil, group)
    if group_pool and not is_done[group_pool .. backend.listing] then
      is_done[group_pool .. backend.listing] = true
      if not config.pair_by_group then
        redis.call('DEL', group_pool)
      end
      for _, model in ipairs(cjson.decode(backend.listing)) do
        local pool = group_pool .. ':' .. model
        if not is_done[pool] then
          is_done[pool] = true
          refresh_pool({ role = role, model = model, group = group }, pool_key(role, model))
        end
      end
    end
  end
end

local function reload_config()
  local before, after = config, read_config()
  unsettle()
  local is_same = true
  for _, name in ipairs({ 'policy', 'pair_by_group', 'max_inflight', 'max_prefill_inflight' }) do
    is_same = is_same and before[name] == after[name]
  end
  local addresses = is_same and {} or redis.call('ZRANGE', key('backends'), 0, -1)
  config = after
  for _, address in ipairs(addresses) do
    forget_stats(address)
    score_in_pools(stats_of(address))
  end
  if before.pair_by_group ~= after.pair_by_group then
    derive_group_pools(addresses)
  end
end

local function adopt_config(given, is_starting)
  local author = redis.call('HGET', key('meta'), 'rules_by')
  if author and not is_starting and redis.call('SISMEMBER', key('replicas'), author) == 1 then
    return
  end
  redis.call('HSET', key('meta'), 'rules', given, 'rules_by', replica)
  if given ~= stored_config then
    stored_config = given
    reload_config()
  end
end

-- Apart from `rules`, which replicas of the first release overwrite.
local function store_applied(applied)
  redis.call('HSET', key('config'), 'version', whole(applied.version), 'config', applied.config,
    'rules', applied.rules, 'file', applied.file, 'earlier_files', applied.earlier_files,
    'is_closed', applied.is_closed and 1 or 0)
  redis.call('HSET', key('meta'), 'applied', applied.rules)
  applied_config = applied.rules
  reload_config()
end
