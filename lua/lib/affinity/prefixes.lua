-- The prefix index: which backends probably have the start of a prompt in their cache.
-- A request has the hashes of ever longer prefixes of its prompt. The entry for a hash is its
-- spill pressure, and then for each holder: name, cache and tokens written.
-- docs/scheduling.md explains the rules.
--include lib/affinity/recent
--include lib/fleet/stats
--include lib/scheduling/score
--export look_up_prefix, remember_prefix

local MAX_HOLDERS = 4
local SPILL_PRESSURE_OF_A_FORK = 0.25
-- A guess that is too high costs nothing, and one that is too low loses hits.
local CAPACITY_MARGIN, UNKNOWN_CAPACITY = 2, 4e6
local CHANCE_WITHIN_MARGIN = 0.25

local function holder_named(name)
  local number = string.match(name, '#(%d+)$')
  if not number then
    return stats_of(name)
  end
  return (stats_of(engine_of(name)).ranks or NONE)[number + 1]
end

local function read_entry(text)
  local holders = { spill_pressure = tonumber(string.match(text, '%S+')) }
  for stamp, name, cache, written in string.gmatch(text, '( (%S+) (%d+) (%d+))') do
    local backend = holder_named(name)
    if backend and backend.cache == cache then
      local capacity = backend.capacity > 0 and backend.capacity * CAPACITY_MARGIN or UNKNOWN_CAPACITY
      local age = backend.written - written
      local holder = { name = name, address = backend.address, stamp = stamp, is_old = age * CAPACITY_MARGIN > capacity }
      holders[#holders + 1] = age <= capacity and holder or nil
    end
  end
  return #holders > 0 and holders or nil
end

-- Returns:
--   holders, engines  their names, and their addresses
--   shares            name -> the part of the prompt that it has
--   likely_shares     the same, less for a holder that has probably evicted it
--   common_share      the part that counts as cached everywhere
--   spill_pressure    from 0 to 1: how much of a holder's advantage is used up
--   entries, deepest, common  by the number of their hash; the last with holders; the last that all have
local function look_up_prefix(request)
  local prefix = { entries = {}, holders = {}, engines = {}, shares = {}, likely_shares = {}, common = 0, common_share = 0 }
  local texts = read_recent('prefixes', request.prefix_hashes)
  for i = #texts, 1, -1 do
    local entry, share = texts[i] and read_entry(texts[i]), request.prefix_lengths[i] / request.length
    if entry then
      prefix.entries[i], prefix.deepest = entry, prefix.deepest or i
      prefix.spill_pressure = prefix.spill_pressure or entry.spill_pressure
      if #entry == MAX_HOLDERS then
        prefix.common, prefix.common_share = i, share
        break
      end
      for _, holder in ipairs(entry) do
        if not prefix.shares[holder.name] then
          local count = #prefix.holders + 1
          prefix.holders[count], prefix.engines[count], prefix.shares[holder.name] = holder.name, holder.address, share
          prefix.likely_shares[holder.name] = holder.is_old and share * CHANCE_WITHIN_MARGIN or share
        end
      end
    end
  end
  return prefix
end

-- The load that a request waits behind for its holder's sake, as a part of what the cache is worth.
local function added_pressure(request, picked)
  local worth = cache_worth(request, picked.backend, config)
  return worth > 0 and (load_score(picked.backend, config) - picked.floor) / worth or 0
end

-- Enters the backend that was picked to prefill as a holder of each of the request's hashes.
-- Its new count of tokens is stored together with its charge.
local function remember_prefix(request, picked)
  local backend, prefix, hashes = picked.backend, request.prefix, request.prefix_hashes
  local share = prefix.shares[backend.name] or prefix.common_share
  backend.written = backend.written + math.ceil(request.tokens * (1 - share))
  local own, entries = ' ' .. backend.name .. ' ' .. backend.cache .. ' ' .. whole(backend.written), {}
  for i = math.max(prefix.common, 1), #hashes do
    local entry, stamps, pressure = prefix.entries[i] or NONE, { own }, '0'
    for _, holder in ipairs(entry) do
      if holder.name ~= backend.name then
        stamps[#stamps + 1] = #stamps < MAX_HOLDERS and holder.stamp or nil
      elseif i == prefix.deepest then
        local more = added_pressure(request, picked) + (i < #hashes and SPILL_PRESSURE_OF_A_FORK or 0)
        pressure = string.format('%.3f', math.min(1, entry.spill_pressure + more))
      else
        pressure = entry.spill_pressure
      end
    end
    entries[#entries + 1] = hashes[i]
    entries[#entries + 1] = pressure .. table.concat(stamps)
  end
  write_recent('prefixes', entries, config.prefix_index_size)
end
