-- The prefix index: which backends probably have the start of a prompt in their cache.
-- A request has the hashes of ever longer prefixes of its prompt. The entry for a hash is its
-- spill pressure, and then for each holder: name, cache and tokens written.
-- docs/scheduling.md explains the rules.
local recent, stats = require('affinity/recent'), require('fleet/stats')
local tuning, util = require('tuning'), require('util')

local prefixes = {}

local function read_entry(tx, text)
  local holders = { spill_pressure = tonumber(string.match(text, '%S+')) }
  for stamp, name, cache, written in string.gmatch(text, '( (%S+) (%d+) (%d+))') do
    local backend = stats.named(tx, name)
    if backend and backend.cache == cache then
      local age = (backend.written - written) / (backend.capacity > 0 and backend.capacity or tuning.UNKNOWN_CAPACITY)
      local holder = { name = name, address = backend.address, stamp = stamp, is_old = age > 1 }
      holders[#holders + 1] = age <= tuning.CAPACITY_MARGIN and holder or nil
    end
  end
  return #holders > 0 and holders or nil
end

-- Returns:
--   holders         their names and addresses, from the one that has most
--   shares          name -> the part of the prompt that it has
--   likely_shares   the same, less for a holder that has probably evicted it
--   common_share    the part that counts as cached everywhere
--   spill_pressure  from 0 to 1: how much of a holder's advantage is used up
--   entries, deepest, common  by the number of their hash; the last with holders; the last that all have
function prefixes.look_up(tx, request)
  local prefix = { entries = {}, holders = {}, shares = {}, likely_shares = {}, common = 0, common_share = 0 }
  local texts = recent.read(tx:key('prefixes'), request.prefix_hashes)
  for i = #texts, 1, -1 do
    local entry, share = texts[i] and read_entry(tx, texts[i]), request.lengths[i] / request.length
    if entry then
      prefix.entries[i], prefix.deepest = entry, prefix.deepest or i
      prefix.spill_pressure = prefix.spill_pressure or entry.spill_pressure
      if #entry >= tuning.MAX_HOLDERS then
        prefix.common, prefix.common_share = i, share
        break
      end
      for _, holder in ipairs(entry) do
        if not prefix.shares[holder.name] then
          prefix.holders[#prefix.holders + 1], prefix.shares[holder.name] = holder, share
          prefix.likely_shares[holder.name] = holder.is_old and share * tuning.CHANCE_WITHIN_MARGIN or share
        end
      end
    end
  end
  return prefix
end

-- Enters the backend that prefills as a holder of each of the request's hashes. `used_up` is the
-- part of its cache's worth that the request has paid to be there.
function prefixes.remember(tx, request, backend, used_up)
  local prefix, hashes = request.prefix, request.prefix_hashes
  backend.written = backend.written + math.ceil(request.tokens * (1 - (prefix.shares[backend.name] or prefix.common_share)))
  local own, entries = ' ' .. backend.name .. ' ' .. backend.cache .. ' ' .. util.whole(backend.written), {}
  for i = math.max(prefix.common, 1), #hashes do
    local entry, stamps, pressure = prefix.entries[i] or util.NONE, { own }, '0'
    for _, holder in ipairs(entry) do
      if holder.name ~= backend.name then
        stamps[#stamps + 1] = #stamps < tuning.MAX_HOLDERS and holder.stamp or nil
      elseif i == prefix.deepest then
        local more = used_up + (i < #hashes and tuning.FORK_PRESSURE or 0)
        pressure = string.format('%.3f', math.min(1, entry.spill_pressure + more))
      else
        pressure = entry.spill_pressure
      end
    end
    entries[#entries + 1] = hashes[i]
    entries[#entries + 1] = pressure .. table.concat(stamps)
  end
  recent.write(tx:key('prefixes'), entries, tx.config.prefix_index_size)
end

return prefixes
